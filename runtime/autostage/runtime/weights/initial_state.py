"""Builds a rank's model and gives its tensors their initial values."""

from collections.abc import Callable, Collection, Iterable
from typing import Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.model.deferred_init import (
    SMALLEST_DEFERRED_BYTES,
    DeferredModel,
    build_deferred,
    build_materialized,
    defer,
    is_deferred,
    state_tensors,
)
from autostage.runtime.tensor_io.pieces import TensorPiece, expert_slice, tensor_parallel_slice
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.tensor_io.replicated import ReplicatedPieces
from autostage.runtime.training import Training
from autostage.runtime.user_code.stale_models import relinking_copies
from autostage.runtime.weights.loading import WeightFiles, model_identity
from autostage.runtime.weights.random_init import build_exact_deferred, initialize_pieces


class SavedWeights(Protocol):
    """What `InitialState` needs of a run's checkpoints, if it has any. They live in a higher layer."""

    def prepare(self, model: nn.Module, identity: str, training: Training) -> None:
        """Gets the model before it is traced or sharded."""

    def __contains__(self, name: str) -> bool: ...

    def load_weights(self, local: LocalState, as_read: Collection[str]) -> None:
        """Fills the tensors that it contains. Of the others, `Training.weights` had those `as_read`."""


class InitialState:
    """A rank's model, and the source of its tensors' first values.

    An engine calls `allocate` for the tensors that it holds, shards them, and then calls `fill`.

    A value comes from the checkpoint, or else from `Training.weights`, or else from the seeded factory.
    """

    def __init__(
        self,
        training: Training,
        seed: int,
        parallel: ParallelContext,
        tick: Callable[[], None] = lambda: None,
        checkpoint: SavedWeights | None = None,
    ) -> None:
        self._training, self._seed, self._parallel, self._checkpoint = training, seed, parallel, checkpoint
        self._progress = SharedProgress(parallel, tick)
        self._runs_the_module = parallel.plan.runs_module
        with self._progress.shared():
            self._deferred = self._build()
            self.model, self.identity = self._deferred.model, model_identity(self._deferred.model)
            if checkpoint is not None:
                checkpoint.prepare(self.model, self.identity, training)
            self._unsaved = [
                n for n in state_tensors(self.model) if checkpoint is None or n not in checkpoint
            ]
            self._files = None
            if training.weights is not None and self._unsaved:
                self._files = WeightFiles(training.weights, self.model, self._progress.advance)

    def allocate(self, tensors: Iterable[torch.Tensor], local: LocalState | None = None) -> None:
        """Gives the tensors device memory in place, so that ties, hooks and the program still refer to them.

        Those that are split in `local` shrink to this rank's part first. The memory of a large weight is not
        written yet, so on the CPU it costs nothing before it is sharded.
        """
        parallel, held = self._parallel, local.tensors if local else {}
        splits, experts = (local.splits, local.experts) if local else ({}, ())
        split_of = {id(held[name]): split for name, split in splits.items() if name in held}
        stacked = {id(held[name]) for name in experts if name in held}
        layout = torch.contiguous_format if parallel.plan.sharded else torch.preserve_format
        for tensor in tensors:
            if isinstance(tensor, DTensor):
                continue
            was_deferred = is_deferred(tensor)
            value = torch.empty_like(tensor, device="meta") if was_deferred else tensor.data
            if split := split_of.get(id(tensor)):
                value = tensor_parallel_slice(value, split, parallel.tensor_rank, parallel.plan.tensor)
            if id(tensor) in stacked:
                value = expert_slice(value, parallel)
            if was_deferred:
                tensor.data = torch.empty_like(value, device=parallel.device, memory_format=layout)
            else:
                is_expanded = value.layout == torch.strided and 0 in value.stride()  # It could not be filled.
                tensor.data = (value.contiguous() if is_expanded else value).to(parallel.device)

    def fill(self, local: LocalState) -> None:
        """Writes the first values into the rank's tensors. Every rank calls this, once they are sharded."""
        # What FSDP has replaced, and what other stages hold, would otherwise keep its memory.
        defer(
            parameter
            for name, parameter in self.model.named_parameters()
            if parameter is not local.tensors.get(name)
            and parameter.numel() * parameter.itemsize >= SMALLEST_DEFERRED_BYTES
        )
        files, drawn, stored = self._files, ReplicatedPieces(local), ReplicatedPieces(local)
        for name in filter(local.tensors.__contains__, self._unsaved):
            if files and name in files:
                stored.add(name, name, local.tensors[name])
            elif name in self._deferred.uninitialized:
                drawn.add(name, name, local.tensors[name])

        def initialize_own_part(pieces: list[TensorPiece]) -> None:
            if pieces:
                advance = self._progress.advance
                with relinking_copies(self.model, self._training.model) as factory:
                    initialize_pieces(factory, self._seed, self._deferred, drawn.pieces(), pieces, advance)

        drawn.load(initialize_own_part, self._progress)
        if files:
            stored.load(files.read_into, self._progress)
        if self._checkpoint is not None:
            self._checkpoint.load_weights(local, [n for n in self._unsaved if files and n in files])
        if self._runs_the_module and not self._parallel.plan.sharded:
            nn.Sequential(self.model).to(
                self._parallel.device
            )  # A recurrent layer packs its weights for cuDNN.

    def _build(self) -> DeferredModel:
        factory, seed, advance = self._training.model, self._seed, self._progress.advance
        deferred = build_deferred(factory, seed, advance)
        if deferred.can_reinitialize and deferred.attributes_exact:
            return deferred
        if self._runs_the_module:
            return self._build_exact(factory, deferred)
        with relinking_copies(deferred.model, factory) as remembered:
            return self._with_tensors_of(self._build_exact(remembered, deferred), deferred)

    def _build_exact(self, factory: Callable[[], nn.Module], deferred: DeferredModel) -> DeferredModel:
        if deferred.can_reinitialize:
            return build_exact_deferred(factory, self._seed, self._progress.advance)
        return DeferredModel.of(build_materialized(factory, self._seed, self._progress.advance), [])

    @staticmethod
    def _with_tensors_of(exact: DeferredModel, deferred: DeferredModel) -> DeferredModel:
        # The plan's trace is of a deferred model, so only tensors may differ from it.
        for module, source in zip(deferred.model.modules(), exact.model.modules(), strict=True):
            vars(module).update(
                {k: v for k, v in vars(source).items() if type(v) is torch.Tensor and v.is_leaf}
            )
        values = state_tensors(exact.model)
        for name, tensor in state_tensors(deferred.model).items():
            tensor.data = values[name].data
        return DeferredModel(deferred.model, exact.creation_order, exact.uninitialized)
