"""The model's way between the ranks and the output folder: its first weights, its layout and its folders."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from autostage.runtime.checkpoint.formats.reader import LAYOUT, OMITTED
from autostage.runtime.checkpoint.frozen import FrozenWatch
from autostage.runtime.checkpoint.loader import CheckpointLoader
from autostage.runtime.checkpoint.models.describing import describe, preview_on_save
from autostage.runtime.checkpoint.models.finishing import run_model_code, write_other_files
from autostage.runtime.checkpoint.models.gathering import GatheringWriter
from autostage.runtime.checkpoint.models.layout import UNFINISHED_STEM, ModelLayout
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.output.model_folder import replace_model
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.training import Training
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.stale_models import relinking_copies
from autostage.runtime.weights import extra_state
from autostage.runtime.weights.loading import state_names
from autostage.runtime.weights.origins import Origins


class StoredModel:
    """The `SavedWeights` of a run. What it learns of the unsharded model, it later uses to save it.

    Every rank must make the same calls. Only rank 0 keeps the layout.
    """

    def __init__(
        self,
        loader: CheckpointLoader,
        folder: OutputFolder,
        parallel: ParallelContext,
        seed: int,
        progress: SharedProgress,
    ) -> None:
        self._loader, self._folder, self._parallel = loader, folder, parallel
        self._seed, self._progress = seed, progress

    def prepare(self, model: nn.Module, identity: str, training: Training) -> None:
        loader = self._loader
        if loader.exists:
            loader.check_model(identity)
            loader.load_extra_state(model)  # before the trace, whose constants it may change
        origins = Origins(model, training.weights, self._folder.root, loader.exists and bool(loader.omitted))
        self.frozen, self._first_names = (
            FrozenWatch(model, origins, self._progress),
            set(state_tensors(model)),
        )
        if self._parallel.rank == 0:
            self._layout = layout = describe(model, origins)
            layout.on_save_files, layout.lacks_on_save = preview_on_save(training.on_save, layout)

    def __contains__(self, name: str) -> bool:
        return self._loader.exists and name in self._loader

    def load_weights(self, local: LocalState, as_read: Collection[str]) -> None:
        if self._loader.exists:
            self._loader.load_weights(local, self.frozen)
        self.frozen.watch(local, as_read)

    def to_save(self, model: nn.Module, local: LocalState) -> tuple[Collection[str], dict[str, bytes]]:
        """Returns the weights that a checkpoint is to leave out, and on rank 0 what an export needs."""
        omitted = self.frozen.to_omit(unchanged := self.frozen.unchanged(local))
        if self._parallel.rank:
            return omitted, {}
        objects = {
            OMITTED: {name: list(weight) for name, weight in omitted.items()},
            LAYOUT: vars(self._as_trained(model, local, unchanged)),
        }
        return omitted, {key: plain_values.dumps(value) for key, value in objects.items()}

    def write(self, model: nn.Module, local: LocalState, training: Training, name: str) -> None:
        """Writes one of `MODEL_FOLDERS`, which appears only once it is complete."""
        folder, advance, is_first = self._folder, self._progress.advance, self._parallel.rank == 0
        partial, entries = folder.partial(folder.root, name), extra_state.gather(model, local)
        unchanged = self.frozen.unchanged(local)
        shared: list[Any] = [None]
        if is_first:
            layout, others = self._as_trained(model, local, unchanged).with_extra_state(entries)
            shared = [replace(layout, files={}, on_save_files={})]
        dist.broadcast_object_list(shared, group=self._parallel.host_group, group_src=0)
        writer = GatheringWriter(shared[0], {k: entries[k] for k in entries.keys() & shared[0].names}, local)
        with self._progress.shared():
            partial.mkdir(exist_ok=True)
            writer.write(partial, advance)
        with self._progress.shared():
            if is_first:
                if UNFINISHED_STEM in layout.tensors:
                    with relinking_copies(model, training.model) as factory:
                        others = run_model_code(partial, layout, factory, self._seed, others, advance)
                write_other_files(partial, layout.files, others)
                if training.on_save:
                    with blame_user("Training.on_save"):
                        training.on_save(partial)
                replace_model(folder, partial, advance, name)

    def _as_trained(self, model: nn.Module, local: LocalState, unchanged: Mapping[str, int]) -> ModelLayout:
        new = local.tensors.keys() - self._first_names
        new_keys = {name: keys for name, keys in state_names(model).items() if name in new} if new else {}
        return self._layout.as_trained(self.frozen.origins.in_base.intersection(unchanged), new_keys)
