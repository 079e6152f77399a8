"""What follows a step's update: the evaluation, `training.keepBest`, `on_metrics`, and an early end."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autostage.api.encoding.units import format_count
from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.optim.epochs import samples_per_epoch
from autostage.runtime.optim.update import WeightUpdate
from autostage.runtime.output.checkpoints import BestEvaluation, CheckpointManifest
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.trainer.best import best_after, is_out_of_patience
from autostage.runtime.trainer.step_log import StepLog, finite
from autostage.runtime.training import Training

_ASKED_TO_STOP = "Training.on_metrics returned True"


@dataclass
class LoopActions:
    """What the end of a step has the loop do. The first three are collective."""

    evaluate: Callable[[], dict[str, float]]
    checkpoint: Callable[[], None]
    """Saves this step, unless it is saved already."""
    sum: Callable[..., list[float]]
    is_saved: Callable[[], bool]
    report: Callable[[dict[str, float]], None]
    say: Callable[[str], None]


@dataclass
class _Evaluation:
    loss: float
    best: BestEvaluation | None
    """The best once this one is counted."""


class StepEnd:
    """Finishes steps. Every rank must make the same calls, and only rank 0 has a `log`.

    A resume repeats its step's evaluation, so one is counted only after anything that may save the step.
    """

    def __init__(
        self,
        training: Training,
        settings: TrainingSettings,
        manifest: CheckpointManifest,
        update: WeightUpdate,
        log: StepLog | None,
        folder: OutputFolder | None,
        loop: LoopActions,
    ) -> None:
        self._training, self._settings, self._manifest, self._update = training, settings, manifest, update
        self._log, self._folder, self._loop = log, folder, loop
        self._epoch_samples = samples_per_epoch(training, settings)
        self.last_step = settings.last_step
        """The step after which training ends. An early end lowers it."""

    def finish(self) -> None:
        """Evaluates if that is due, and gives the step to `on_metrics`. Either may end training."""
        self._finish(self._is_evaluation_due(), was_reported=False, was_stopped=False)

    def finish_resumed(self) -> None:
        """Finishes the checkpoint's step, which was saved before that."""
        step, flags = self._manifest.step, (False, False, False)
        if self._log and self._folder:
            record = self._folder.record()
            assert record
            was_reported = record.reported_step == step
            self._log.resume(self._folder.logged(), step, was_reported)
            # What was a shorter run's last evaluation may still be the best.
            counts = bool(self._settings.keep_best) and "eval_loss" in self._log.values
            flags = counts, was_reported, record.stopped_short_of == self.last_step
        was_evaluated, was_reported, was_stopped = map(bool, self._loop.sum(*flags))
        self._finish(was_evaluated or self._is_evaluation_due(), was_reported, was_stopped)

    def _finish(self, is_due: bool, was_reported: bool, was_stopped: bool) -> None:
        step, can_evaluate = self._manifest.step, self._training.eval_dataset is not None
        evaluation = self._evaluate() if can_evaluate and is_due else None
        stops = bool(self._training.on_metrics) and not was_reported and self._call_back()
        if (stops or was_stopped) and step < self.last_step:
            self._end_early(_ASKED_TO_STOP)
            if can_evaluate and not evaluation:
                evaluation = self._evaluate()
        if evaluation:
            self._manifest.best = evaluation.best
            self._update.after_evaluation(step, evaluation.loss)

    def _is_evaluation_due(self) -> bool:
        step, settings, length = self._manifest.step, self._settings, self._epoch_samples
        if step == self.last_step or self._update.wants_evaluation(step):
            return True
        if settings.eval_every_steps:
            return step % settings.eval_every_steps == 0
        if not length or not (settings.epochs or settings.keep_best):
            return False
        return self._manifest.samples % length < settings.global_batch_size

    def _evaluate(self) -> _Evaluation:
        step, rule, results = self._manifest.step, self._settings.keep_best, self._loop.evaluate()
        values = {name if name.startswith("eval_") else f"eval_{name}": v for name, v in results.items()}
        values["eval_loss"] = loss = results["loss"]
        if self._log:
            self._log.evaluated(step, values)
        if math.isfinite(loss):
            self._loop.report(finite(values))
        else:
            self._loop.say(f"The evaluation loss of step {step} is {loss}.")
        if not rule:
            return _Evaluation(loss, None)
        try:
            best = best_after(rule, self._manifest.best, step, values)
        except UserError:
            self._loop.checkpoint()
            raise
        if best and best.step == step:
            self._loop.checkpoint()
        elif best and is_out_of_patience(rule, best) and step < self.last_step:
            self._end_early(f"{best.metric} was no better in {format_count(best.misses, 'evaluation')}")
        return _Evaluation(loss, best)

    def _call_back(self) -> bool:
        """Calls `on_metrics`, and returns on every rank whether it ends training."""
        step = self._manifest.step
        stops = self._loop.sum(self._log is not None and self._log.call_back(step))[0] > 0
        if self._log and self._folder and (stops or self._loop.is_saved()):
            self._folder.note_reported(step, self._settings.last_step if stops else None)
        return stops

    def _end_early(self, cause: str) -> None:
        self.last_step = self._manifest.step
        self._loop.say(f"Training ends after step {self.last_step}, since {cause}.")
        self._loop.checkpoint()
        self._loop.report({})
