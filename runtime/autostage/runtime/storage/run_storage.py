"""Resumes and saves a run, and writes its model. Every rank makes the same calls."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from autostage.api.assignment import Assignment
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.share import Share
from autostage.runtime.shards.progress import SharedProgress
from autostage.runtime.storage.checkpoints import Checkpoint, CheckpointWriter, find_newest, tidy
from autostage.runtime.storage.folder import OutputFolder, Owner
from autostage.runtime.storage.model_files import write_model
from autostage.runtime.storage.resuming import SavedRun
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
        self._progress = SharedProgress(groups, tick)
        self._writer = CheckpointWriter(self.folder, groups, self._settings, self._progress, saved)
        self.newest = SavedRun.open(lambda: find_newest(self.folder, say), groups, self._progress)
        """Where the model's weights come from, if there is a checkpoint."""

    def resume(self, state: TrainingState, fresh: Checkpoint) -> Checkpoint | None:
        """Takes the folder over. `fresh` describes the run at step 0. A refusal changes nothing."""
        # A superseded attempt may have saved once more while this one built its model.
        later = SavedRun.open(self._find_later, self._groups, self._progress)
        saved, self.newest = later or self.newest, None
        if saved:
            saved.check_run(fresh, self._settings)
        step = saved.checkpoint.step if saved else 0
        with self._progress.shared():
            if self._groups.rank == 0:
                self.folder.claim(self._groups.plan, step)
                tidy(self.folder, step, self._progress.advance)
        if saved is None:
            return None
        if later:
            later.load_weights(state.share)
        state.load(saved)
        self._say(f"Resuming after step {step}, from {saved.path}.")
        self._saved(step)
        return saved.checkpoint

    def save(self, state: TrainingState, at: Checkpoint) -> None:
        """Returns once the rank's part is in host memory. Call `finish` first."""
        items, live = state.to_save()
        self._writer.start(items, at.model_copy(), live)

    def before_update(self) -> None:
        self._writer.before_update()

    def finish(self) -> None:
        self._writer.finish()

    def write_model(self, model: nn.Module, share: Share, training: Training) -> None:
        write_model(self.folder, model, share, training, self._progress)

    def _find_later(self) -> tuple[Path, Checkpoint] | None:
        found = find_newest(self.folder, lambda _: None)
        return None if found and self.newest and found[0] == self.newest.path else found
