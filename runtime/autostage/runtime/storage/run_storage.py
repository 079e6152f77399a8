"""Resumes and saves a run, and writes its model. Every rank makes the same calls."""

from collections.abc import Callable

from torch import nn

from autostage.api.assignment import Assignment
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.share import Share
from autostage.runtime.storage.checkpoints import Checkpoint, CheckpointWriter
from autostage.runtime.storage.folder import OutputFolder, Owner
from autostage.runtime.storage.model_files import write_model
from autostage.runtime.storage.resuming import take_over
from autostage.runtime.storage.state import TrainingState
from autostage.runtime.training import Training


class RunStorage:
    def __init__(
        self,
        assignment: Assignment,
        groups: Groups,
        tick: Callable[[], None],
        say: Callable[[str], None],
        saved: Callable[[int], None],
    ) -> None:
        assert assignment.output_dir is not None
        self._settings, self._groups, self._say, self._saved = assignment.spec.training, groups, say, saved
        owner = Owner(run_id=assignment.run_id, attempt=assignment.attempt)
        self.folder = OutputFolder(assignment.output_dir, owner)
        self.newest = None
        self._writer = CheckpointWriter(self.folder, groups.storage, self._settings.keep_checkpoints, saved)

    def resume(self, state: TrainingState, fresh: Checkpoint) -> Checkpoint | None:
        found = take_over(self.folder, fresh, self._settings.steps, self._groups, self._say)
        if found is None:
            return None
        path, checkpoint = found
        state.load(path, checkpoint.step)
        self._say(f"Resuming after step {checkpoint.step}, from {path}.")
        self._saved(checkpoint.step)
        return checkpoint

    def save(self, state: TrainingState, at: Checkpoint) -> None:
        self._writer.start(state.to_save(), at.model_copy())

    def before_update(self) -> None:
        self._writer.before_update()

    def finish(self) -> None:
        self._writer.finish()

    def write_model(self, model: nn.Module, share: Share, training: Training) -> None:
        write_model(self.folder, model, share, training)
