"""The trainer's one entry point to checkpoints and to the finished model."""

from collections.abc import Callable

from torch import nn

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.runtime.checkpoint.loader import CheckpointLoader
from autostage.runtime.checkpoint.state import TrainingState
from autostage.runtime.checkpoint.stored_model import StoredModel
from autostage.runtime.checkpoint.takeover import take_over
from autostage.runtime.checkpoint.writer import CheckpointWriter
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.identity.job import IdentifiedJob
from autostage.runtime.output.checkpoints import CheckpointManifest, clean_up
from autostage.runtime.output.folder import MODEL, OutputFolder
from autostage.runtime.output.model_folder import finish_replacing
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.training import Training
from autostage.runtime.weights import extra_state


class CheckpointManager:
    """Resumes a run, saves it in the background, and writes its model.

    Its constructor and methods are collective: every rank must make the same calls in the same order.
    """

    def __init__(
        self,
        assignment: Assignment,
        job: IdentifiedJob | None,
        parallel: ParallelContext,
        tick: Callable[[], None],
        say: Callable[[str], None],
        saved: Callable[[int], None],
    ) -> None:
        """Only rank 0 has the `job`."""
        self._settings, self._parallel, self._say, self._saved = (
            assignment.spec.training,
            parallel,
            say,
            saved,
        )
        self.folder, self._identity = OutputFolder.of(assignment), job.identity if job else None
        self._progress = SharedProgress(parallel, tick)
        self._writer = CheckpointWriter(self.folder, parallel, self._settings, self._progress, saved)
        with self._progress.shared():
            if job and (aside := take_over(self.folder, job)):
                say(f"The run that was in {self.folder.root} is now in {aside}.")
        self._loader = CheckpointLoader(self.folder, parallel, self._progress, say)
        self.stored_model = StoredModel(
            self._loader, self.folder, parallel, self._settings.seed, self._progress
        )
        self.first_step = 0
        """On rank 0, the step after which this job began, in whichever attempt."""

    def resume(self, state: TrainingState, fresh: CheckpointManifest) -> CheckpointManifest | None:
        """Loads the newest checkpoint into `state`, claims the folder, and returns the manifest, if any.

        `fresh` describes this run at step 0. If the checkpoint does not match it, the folder is unchanged.
        """
        extra_state.gather(state.model, state.local)  # Fails early if the state cannot be saved.
        # A superseded attempt may have saved once more while this one built its model.
        has_later, loader = self._loader.open_newest(), self._loader if self._loader.exists else None
        if loader:
            loader.check_run(fresh, self._settings.last_step)
            if has_later:
                loader.load_weights(state.local, self.stored_model.frozen)
            state.load(loader, self.stored_model.frozen)
        step = loader.checkpoint.step if loader else 0
        with self._progress.shared():
            if self._parallel.rank == 0:
                self._claim(step)
        if loader is None:
            return None
        self._say(f"Resuming after step {step}, from {loader.path}.")
        self._saved(step)
        return loader.checkpoint

    def save(self, state: TrainingState, manifest: CheckpointManifest) -> None:
        """Starts a save, and returns once this rank's part is in host memory. Call `finish` first."""
        omitted, objects = self.stored_model.to_save(state.model, state.local)
        items, live = state.to_save(omitted)
        items.objects |= objects
        known = {"identity": self._identity, "keep_best": self._settings.keep_best}
        self._writer.start(items, manifest.model_copy(update=known), live)

    def before_update(self) -> None:
        self._writer.before_update()

    def finish(self) -> None:
        self._writer.finish()

    def write_model(self, model: nn.Module, local: LocalState, training: Training, name: str = MODEL) -> None:
        self.stored_model.write(model, local, training, name)

    def load_best(self, model: nn.Module, local: LocalState, step: int) -> bool:
        """Puts the weights of that step's checkpoint into the model. Returns False if they are lost."""
        try:
            loader = CheckpointLoader(self.folder, self._parallel, self._progress, self._say, step)
            if loader.exists:
                loader.load_weights(local, self.stored_model.frozen)
                loader.load_extra_state(model)
        except UserError as error:
            if error.reason != "CheckpointDamaged":
                raise
            return False
        return loader.exists

    def _claim(self, step: int) -> None:
        folder, advance = self.folder, self._progress.advance
        folder.check_not_superseded()
        finish_replacing(folder, advance)
        record = folder.claim(self._parallel.plan, step, self._identity)
        clean_up(folder, step, advance)
        self.first_step = record.first_step
        for name in record.foreign:
            self._say(f"{folder.root / name} is yours, so it is left as it is and this run writes none.")
