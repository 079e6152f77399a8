"""Writes the trained model as safetensors under its own `state_dict` names, each rank some of the files."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.model.deferred_init import build_materialized, is_pretrained, state_tensors
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.output.model_folder import replace_model
from autostage.runtime.tensor_io.files import writing
from autostage.runtime.tensor_io.pieces import TensorPiece, narrowed, pieces_of
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.tensor_io.replicated import as_bytes
from autostage.runtime.tensor_io.safetensors_header import header_for
from autostage.runtime.training import Training
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.stale_models import relinking_copies
from autostage.runtime.weights import extra_state
from autostage.runtime.weights.extra_state import EXTRA_STATE_FILE, EXTRA_STATE_VERSION, is_dense
from autostage.runtime.weights.loading import INDEX_FILE, computed_keys, read_state_dict, state_names

_FILE_BYTES = 2 * 2**30
_SMALLEST_FILE_BYTES = 2**18
_LONGEST_WAIT = timedelta(days=1)
"""How long to wait for a rank that is still writing. The watchdog ends the gang if it hangs."""

_Region = tuple[tuple[int, ...], tuple[int, ...]]
"""A piece's offsets and sizes."""


class _Tensor(NamedTuple):
    """One tensor of the model's files, and the ranks that hold each region of it."""

    key: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[_Region, list[int]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def senders(self, writer: int) -> list[tuple[_Region, int]]:
        """Returns each region with the rank that sends it to `writer`, which is itself where possible."""
        # Ranks with close numbers tend to share a node. Any holder would give the same values.
        return [(region, min(ranks, key=lambda r: abs(r - writer))) for region, ranks in self.holders.items()]


def write_model(
    folder: OutputFolder,
    model: nn.Module,
    local: LocalState,
    training: Training,
    progress: SharedProgress,
    name: str,
) -> None:
    """Writes one of `MODEL_FOLDERS`, which appears only once it is complete. Every rank must call this."""
    partial, entries = folder.partial(folder.root, name), extra_state.gather(model, local)
    has_hooks = bool(computed_keys(model))
    if has_hooks:
        writer = _Writer(
            {n: [n] for n, tensor in state_tensors(model).items() if is_dense(tensor)}, {}, local
        )
    else:
        writer = _Writer(state_names(model), {k: v for k, v in entries.items() if is_dense(v)}, local)
    with progress.shared():
        partial.mkdir(exist_ok=True)
        writer.write(partial, progress.advance)
    with progress.shared():
        if local.parallel.rank == 0:
            writer.write_index(partial)
            if has_hooks:
                with relinking_copies(model, training.model) as factory:
                    entries = _through_hooks(partial, factory, entries, progress.advance)
                _write_whole(partial, {k: v for k, v in entries.items() if is_dense(v)}, progress.advance)
            if others := {k: plain_values.to_json(v) for k, v in entries.items() if not is_dense(v)}:
                document = {"version": EXTRA_STATE_VERSION, "entries": others}
                (partial / EXTRA_STATE_FILE).write_text(json.dumps(document))
            _write_configuration(partial, model)
            if training.on_save:
                with blame_user("Training.on_save"):
                    training.on_save(partial)
            replace_model(folder, partial, progress.advance, name)


def _through_hooks(
    folder: Path, factory: Callable[[], nn.Module], entries: dict[str, Any], advance: Callable[[], None]
) -> dict[str, Any]:
    """Returns the `state_dict` that the model's own hooks make of the tensors in `folder`.

    It builds the whole model on the host, and empties `folder`.
    """
    model = build_materialized(factory, 0, advance)
    tensors = state_tensors(model)
    for name, values in read_state_dict(folder).items():
        if name in tensors:
            tensors[name].data = values
        else:
            path, _, leaf = name.rpartition(".")
            model.get_submodule(path).register_buffer(leaf, values)
    extra_state.restore(model, plain_values.loads(plain_values.dumps(entries)))
    for file in list(folder.iterdir()):
        file.unlink()
    with blame_user("the model's state_dict"):
        return model.state_dict()


def _write_whole(folder: Path, tensors: dict[str, torch.Tensor], advance: Callable[[], None]) -> None:
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    with writing(folder / "model.safetensors", advance) as file:
        file.write(header_for({key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}))
        for tensor in tensors.values():
            file.write(as_bytes(tensor.detach().cpu()).numpy().data)


class _Writer:
    """Writes the safetensors files in parallel.

    A tensor cannot span files and nodes cannot safely share a file, so one rank writes each whole tensor.
    """

    def __init__(self, keys: dict[str, list[str]], extra: dict[str, torch.Tensor], local: LocalState) -> None:
        """`keys` maps each of the model's tensors to its `state_dict` keys. Only rank 0 has `extra`."""
        self._parallel = parallel = local.parallel
        self._pieces = {
            (name, (piece.offsets, tuple(piece.values.shape))): piece
            for name, tensor in local.tensors.items()
            if name in keys and _is_source_of(local, name)
            for piece in pieces_of(local, name, name, tensor)
        }
        for key, tensor in extra.items():
            self._pieces[key, ((0,) * tensor.ndim, tuple(tensor.shape))] = TensorPiece.whole(key, tensor)
        self._queues = self._assign(self._gather_layout(keys), local)
        self._files = _name_files(self._queues)
        sends = any(
            sender != writer
            for writer, queue in enumerate(self._queues)
            for tensor in queue
            for _, sender in tensor.senders(writer)
        )
        self._group = parallel.new_host_group(_LONGEST_WAIT) if sends else None

    def write(self, folder: Path, advance: Callable[[], None]) -> None:
        """In each turn every rank collects one tensor and appends it to its file."""
        firsts = {tensors[0].key: name for name, tensors in self._files.items()}
        with ExitStack() as open_file:
            for turn in zip_longest(*self._queues):
                whole = self._collect(turn)
                advance()
                if whole is None:
                    continue
                if name := firsts.get(turn[self._parallel.rank].key):
                    open_file.close()
                    file = open_file.enter_context(writing(folder / name, advance))
                    file.write(header_for({t.key: (t.shape, t.dtype) for t in self._files[name]}))
                file.write(as_bytes(whole).numpy().data)
                del whole

    def write_index(self, folder: Path) -> None:
        if len(self._files) > 1:
            names = {tensor.key: name for name, tensors in self._files.items() for tensor in tensors}
            size = sum(tensor.nbytes for queue in self._queues for tensor in queue)
            index = {"metadata": {"total_size": size}, "weight_map": names}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))

    def _gather_layout(self, keys: dict[str, list[str]]) -> list[_Tensor]:
        held: list[Any] = [None] * self._parallel.dims.devices
        own = [(*place, piece.whole_shape, piece.values.dtype) for place, piece in self._pieces.items()]
        dist.all_gather_object(held, own, self._parallel.host_group)
        tensors: dict[str, _Tensor] = {}
        for rank, pieces in enumerate(held):
            for name, region, shape, dtype in pieces:
                tensor = tensors.setdefault(name, _Tensor(name, name, shape, dtype, defaultdict(list)))
                tensor.holders[region].append(rank)
        # A tied weight goes under each of its names, so that a strict load_state_dict takes the files.
        return [
            tensor._replace(key=key) for name, tensor in tensors.items() for key in keys.get(name, [name])
        ]

    def _assign(self, tensors: list[_Tensor], local: LocalState) -> list[list[_Tensor]]:
        """Returns the tensors that each rank writes.

        They are taken largest first, and each goes to the least loaded rank of the stages that hold it.
        """
        plan = self._parallel.plan
        queues: list[list[_Tensor]] = [[] for _ in range(plan.devices)]
        loads, stages = [0] * plan.devices, [plan.dims.position(rank).stage for rank in range(plan.devices)]
        for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes):
            ranks = (rank for rank, stage in enumerate(stages) if stage in local.stages.get(tensor.name, [0]))
            writer = min(ranks, key=lambda rank: loads[rank] if loads[rank] >= _SMALLEST_FILE_BYTES else 0)
            queues[writer].append(tensor)
            loads[writer] += tensor.nbytes
        # Wide dtypes first, so that every tensor is aligned in its file.
        return [sorted(queue, key=lambda tensor: -tensor.dtype.itemsize) for queue in queues]

    def _collect(self, turn: tuple[_Tensor | None, ...]) -> torch.Tensor | None:
        """Gathers this turn's tensors on their writers, and returns this rank's.

        Receives are posted before any send, so no two ranks wait for each other.
        """
        rank, whole, arriving = self._parallel.rank, None, []
        if own := turn[rank]:
            whole = torch.empty(own.shape, dtype=own.dtype)
            for tag, (region, sender) in enumerate(own.senders(rank)):
                part = narrowed(whole, *region)
                if sender == rank:
                    part.copy_(self._pieces[own.name, region].values)
                elif part.numel():
                    staged = part if part.is_contiguous() else torch.empty(part.shape, dtype=part.dtype)
                    arriving.append((dist.irecv(as_bytes(staged), sender, self._group, tag), staged, part))
        for writer in [*range(rank + 1, len(turn)), *range(rank)]:
            if (tensor := turn[writer]) and tensor.nbytes:
                for tag, (region, sender) in enumerate(tensor.senders(writer)):
                    if sender == rank:
                        values = self._pieces[tensor.name, region].values
                        dist.send(as_bytes(values.cpu()), writer, self._group, tag)
        for work, staged, part in arriving:
            assert work
            work.wait()
            if staged is not part:
                part.copy_(staged)
        return whole


def _is_source_of(local: LocalState, name: str) -> bool:
    """Whether this rank's copy may be saved. Any copy of a weight may, but only replica 0's of a buffer."""
    parallel, stages = local.parallel, local.stages.get(name, [0])
    if isinstance(local.tensors[name], nn.Parameter):
        return parallel.stage in stages
    return (parallel.stage, parallel.replica) == (stages[0], 0)


def _name_files(queues: list[list[_Tensor]]) -> dict[str, list[_Tensor]]:
    """Divides the tensors into files, named as `from_pretrained` expects."""
    files: list[list[_Tensor]] = []
    for queue in queues:
        size = _FILE_BYTES
        for tensor in queue:
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(tensor)
            size += tensor.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{n:05d}-of-{len(files):05d}.safetensors": file for n, file in enumerate(files, 1)}


def _write_configuration(folder: Path, model: Any) -> None:
    if is_pretrained(model):
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.dtype = next(model.parameters()).dtype
        model.config.save_pretrained(folder)
