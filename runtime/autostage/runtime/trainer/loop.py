"""One rank's training: resume, step, evaluate, checkpoint, and write the model."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.measurements import DATA, UPDATE, Measurements
from autostage.api.documents.reports import STOPPED, Progress
from autostage.api.errors import UserError
from autostage.runtime.checkpoint.manager import CheckpointManager
from autostage.runtime.checkpoint.python_values import PythonValues
from autostage.runtime.checkpoint.state import TrainingState
from autostage.runtime.compile.speedups import Speedups
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.samples import all_samples, evaluation_samples
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.identity.job import IdentifiedJob
from autostage.runtime.loader.dispatcher import BatchDispatcher
from autostage.runtime.loader.loader import shared_training_batches, training_batches
from autostage.runtime.metrics.meter import StepMeter
from autostage.runtime.metrics.stage_times import StageTimes
from autostage.runtime.optim.epochs import samples_per_epoch
from autostage.runtime.optim.update import WeightUpdate
from autostage.runtime.output.checkpoints import CheckpointManifest
from autostage.runtime.parallel.data_parallel.engine import DataParallelEngine
from autostage.runtime.parallel.engine import Engine, EngineSetup
from autostage.runtime.parallel.grad_sync.exchange import GradSync
from autostage.runtime.parallel.pipeline.engine import PipelineEngine
from autostage.runtime.timing.clock import Activity
from autostage.runtime.torch_private import wrap_fsdp_exchanges
from autostage.runtime.tracer.trace import training_layout
from autostage.runtime.trackers.session import Trackers
from autostage.runtime.trainer.evaluation import evaluate
from autostage.runtime.trainer.final_models import write_final_models
from autostage.runtime.trainer.step_end import LoopActions, StepEnd
from autostage.runtime.trainer.step_log import StepLog, count_tokens
from autostage.runtime.training import Training
from autostage.runtime.user_code.seeding import seed_device, stable_hash
from autostage.runtime.weights.initial_state import InitialState

_SAVE_SECONDS = 600
"""The time between checkpoints, where the job does not set their interval."""


@dataclass
class TrainerCallbacks:
    """How the loop talks to the process around it.

    `say` shows the user a sentence, and `tick` tells the watchdog that the rank is not stuck.
    """

    progress: Callable[[Progress], None]
    say: Callable[[str], None]
    tick: Callable[[], None]
    stop_requested: Callable[[], bool]
    measured: Callable[[Measurements], None] = lambda _: None
    saved: Callable[[int], None] = lambda step: None


class Trainer:
    """Builds one rank's engine and optimizer for the plan, and trains to the last step."""

    def __init__(
        self,
        assignment: Assignment,
        training: Training,
        parallel: ParallelContext,
        grad_sync: GradSync,
        callbacks: TrainerCallbacks,
    ) -> None:
        self._training, self._parallel, self._callbacks = training, parallel, callbacks
        self._settings, plan = assignment.spec.training, parallel.plan
        self._layout = training_layout(training, assignment.spec)
        self._speedups = None
        if plan.compiled or plan.streams:
            varying = bool(self._layout.lengths) or not self._layout.regular
            speedups = Speedups(parallel, self._settings, varying, callbacks.tick, callbacks.say)
            self._speedups = speedups if speedups.compiler or plan.streams else None
        setup = EngineSetup(training, assignment.spec, self._layout, parallel, grad_sync, self._speedups)
        self._clock, self._stage_times = parallel.clock, StageTimes(parallel)
        if plan.sharded:
            wrap_fsdp_exchanges(self._clock.doing(Activity.COMMUNICATION))
        self._checkpoints, self._folder, saved = None, None, None
        if assignment.output_dir is not None:
            job = None if parallel.rank else IdentifiedJob(assignment, training)
            self._checkpoints = CheckpointManager(
                assignment, job, parallel, callbacks.tick, callbacks.say, callbacks.saved
            )
            self._folder, saved = self._checkpoints.folder, self._checkpoints.stored_model
        self._reader, self._evaluation_reader = self._choose_readers()
        initial = InitialState(training, self._settings.seed, parallel, callbacks.tick, saved)
        self._engine: Engine = (DataParallelEngine if plan.runs_module else PipelineEngine)(setup, initial)
        model, self._local = self._engine.model, self._engine.local
        self._update = WeightUpdate(training, self._settings, model, self._local)
        optimizer, data = self._update.optimizer, all_samples(training, self._settings)
        values = PythonValues(model, plan, self._update, training.loss, data)
        self._compression = grad_sync.power_sgd
        self._state = TrainingState(
            model,
            self._local,
            optimizer,
            values,
            self._compression,
            self._update.average,
            self._update.offloaded,
        )
        self._manifest = CheckpointManifest(
            step=0,
            samples=0,
            loss=0.0,
            seed=self._settings.seed,
            model=self._engine.identity,
            model_class=type(model).__name__.removeprefix("FSDP"),
            optimizer_class=type(optimizer).__name__,
            attempt=assignment.attempt,
        )
        self._meter = StepMeter(assignment, parallel, self._local.tensors.values(), self._publish)
        self._log = None if parallel.rank else StepLog(training, self._folder)
        root = self._folder.root if self._folder else None
        self._trackers = None if parallel.rank else Trackers(assignment, root, callbacks.say)
        self._saved_step, self._epoch_samples = 0, samples_per_epoch(training, self._settings)
        actions = LoopActions(
            evaluate=self._evaluate,
            checkpoint=self._checkpoint,
            sum=self._sum,
            is_saved=lambda: self._saved_step == self._manifest.step,
            report=lambda values: self._report(values=values),
            say=callbacks.say,
        )
        self._step_end = StepEnd(
            training, self._settings, self._manifest, self._update, self._log, self._folder, actions
        )
        self._step_began = self._saved_at = time.perf_counter()

    def run(self) -> None:
        finished = False
        try:
            self._run()
            finished = True
        finally:
            if self._trackers:
                self._trackers.close(finished)

    def _run(self) -> None:
        try:
            if self._checkpoints:
                self._resume(self._checkpoints)
            if self._trackers:
                self._trackers.start(self._folder.logged() if self._folder else ())
            if self._parallel.device.type == "cpu":
                keep_freed_memory()
            with ExitStack() as stack:
                self._train(stack)
        finally:
            if self._speedups:
                self._speedups.close()
            # Also after a failure: a save that is under way holds good weights from before it.
            if self._checkpoints:
                self._checkpoints.finish()
        if self._checkpoints:
            write_final_models(
                self._checkpoints, self._state, self._training, self._manifest.best, self._callbacks.say
            )

    def _choose_readers(self) -> tuple[BatchDispatcher | None, BatchDispatcher | None]:
        """Returns the dispatchers for training and evaluation. Each is None if ranks read their own data."""
        if reader := BatchDispatcher.if_needed(self._parallel, self._layout.samples):
            self._callbacks.say(
                "Rank 0 reads the data for all ranks, since each process may get other samples from it. "
                "To read in parallel, and to resume in the same order, give its generators fixed seeds."
            )
        if self._training.eval_dataset is None:
            return reader, None
        return reader, BatchDispatcher.if_needed(
            self._parallel, evaluation_samples(self._training, self._settings)
        )

    def _train(self, stack: ExitStack) -> None:
        settings, manifest = self._settings, self._manifest
        batches, cold_speedups = self._batches(), self._speedups
        if batches:
            stack.callback(batches.close)  # Its workers ignore SIGTERM, so an exit would wait for them.
        while manifest.step < self._step_end.last_step:
            microbatches = None
            if batches:
                with self._clock.doing(Activity.DATA_WAIT, DATA):
                    microbatches = next(batches)
            if cold_speedups:
                self._warm_up(cold_speedups, microbatches)
            stopping, overdue = self._step(microbatches)
            if cold_speedups:
                cold_speedups.after_first_step()
                cold_speedups = None
            if self._checkpoints and manifest.step == 1:  # The first checkpoint may be hours away.
                self._state.require_savable()
            last = manifest.step == self._step_end.last_step
            every = settings.checkpoint_every_steps
            if last or stopping or overdue or (every and manifest.step % every == 0):
                self._checkpoint()
            if stopping and not last:
                kept = "; its checkpoint is saved" if self._folder else ""
                raise UserError(f"stopped after step {manifest.step}{kept}", STOPPED)
            if last and self._checkpoints:  # so that a failure in evaluation cannot lose the run
                self._checkpoints.finish()
            began = time.perf_counter()
            self._step_end.finish()
            self._step_began += time.perf_counter() - began
            if self._trackers and self._log:
                self._trackers.log(manifest.step, self._log.values)

    def _batches(self) -> Generator[list[Batch], None, None] | None:
        """Skips to the resumed position, and returns the steps' micro-batches on the first stage."""
        parallel, manifest, size = self._parallel, self._manifest, self._settings.global_batch_size
        starts = range(
            manifest.samples, manifest.samples + (self._step_end.last_step - manifest.step) * size, size
        )
        # In rounds, so that the stages that wait can tell a long replay from a hang.
        reads = self._reader.reads if self._reader else not parallel.stage
        while starts and self._sum(reads and not self._layout.samples.skip_toward(manifest.samples, 1.0))[0]:
            self._callbacks.tick()
        self._clock.take()
        self._step_began = self._saved_at = time.perf_counter()
        if parallel.stage:
            return None
        if self._reader:
            return shared_training_batches(self._reader, self._layout, self._settings, parallel.plan, starts)
        return training_batches(self._layout, self._settings, parallel.plan, parallel.replica, starts)

    def _warm_up(self, speedups: Speedups, microbatches: list[Batch] | None) -> None:
        """Compiles before the first step. Steps are seeded afresh, so numbers drawn here change nothing."""
        speedups.warm_up(self._folder, lambda: self._engine.warm_up(microbatches))
        self._clock.take()
        self._step_began = time.perf_counter()

    def _step(self, microbatches: list[Batch] | None) -> tuple[bool, bool]:
        """Runs one step. Returns whether the ranks have agreed to stop, and whether a save is overdue."""
        settings, parallel, manifest = self._settings, self._parallel, self._manifest
        tokens = count_tokens(microbatches) if microbatches and parallel.leads_replica else 0
        terms = [self._accumulate(microbatches).double(), self._local.squared_norm()]
        own = torch.stack(terms).to("cpu", non_blocking=True)
        late = not settings.checkpoint_every_steps and self._step_began > self._saved_at + _SAVE_SECONDS
        intervals = self._clock.take()  # The step's one wait for the GPU, by which the copy has arrived.
        flags = self._callbacks.stop_requested(), late, self._meter.due, self._engine.has_named_values
        with self._clock.doing(Activity.IDLE):
            loss, squared_norm, all_tokens, stopping, overdue, due, has_values, *busy = self._sum(
                *own.tolist(), tokens, *flags, *self._stage_times.own_terms(intervals)
            )
            named = self._engine.take_named_values() if has_values else {}
        intervals += self._clock.take()
        self._stage_times.add(busy)
        # Without clipping, the optimizer or its hooks may cope with such a gradient.
        if not math.isfinite(loss + (squared_norm if settings.max_grad_norm else 0)):
            raise self._diverged(
                f"the {'gradient' if math.isfinite(loss) else 'loss'} of step {manifest.step + 1} is"
            )
        self._meter.add(
            intervals,
            manifest.step + 1,
            loss,
            bool(due or stopping) or manifest.step + 1 == settings.last_step,
        )
        if self._checkpoints:
            with self._clock.doing(Activity.CHECKPOINT):
                self._checkpoints.before_update()
        learning_rate = self._update.learning_rate
        with self._clock.doing(Activity.COMPUTE, UPDATE):
            self._update.apply(
                manifest.step + 1, loss, squared_norm**0.5, lambda: self._reevaluate_loss(microbatches)
            )
        self._state.values.after_step()
        manifest.step, manifest.samples, manifest.loss = (
            manifest.step + 1,
            manifest.samples + settings.global_batch_size,
            loss,
        )
        began, self._step_began = self._step_began, time.perf_counter()
        seconds = self._step_began - began
        if self._log:
            length = self._epoch_samples
            ours = {
                "loss": loss,
                "seconds": seconds,
                "learning_rate": learning_rate,
                "grad_norm": squared_norm**0.5,
                "epoch": manifest.samples / length if length else None,
                "samples_per_second": settings.global_batch_size / seconds,
                "tokens_per_second": all_tokens / seconds or None,
            }
            self._log.trained(manifest.step, ours, named)
        self._report(seconds, self._log.values if self._log else None)
        return stopping > 0, overdue > 0

    def _accumulate(self, microbatches: list[Batch] | None) -> torch.Tensor:
        parallel, step = self._parallel, self._manifest.step
        # Tensor shards must draw the same dropout masks for the values that they all hold.
        seed_device(
            stable_hash(self._settings.seed, "step", step, parallel.stage, parallel.replica), parallel.device
        )
        self._compression.step = step
        loss = self._engine.accumulate(microbatches)
        self._compression.release_restored()
        for weight in self._local.parameters.values():
            if not weight.requires_grad:  # A graph has a gradient for one that was frozen after the trace.
                weight.grad = None
        return loss

    def _reevaluate_loss(self, microbatches: list[Batch] | None) -> tuple[float, float]:
        """The loss and the gradients' norm at the weights as they are now, for an optimizer's closure."""
        own_loss = self._accumulate(microbatches)
        loss, squared_norm = self._sum(float(own_loss), float(self._local.squared_norm()))
        self._callbacks.tick()
        return loss, squared_norm**0.5

    def _report(self, seconds: float = 0.0, values: dict[str, float] | None = None) -> None:
        """Reports progress. Without `seconds`, it reports an evaluation or a resume and not a new step."""
        manifest, values = self._manifest, dict(values or {})
        self._callbacks.tick()
        self._callbacks.progress(
            Progress(
                attempt=manifest.attempt,
                step=manifest.step,
                first_step=self._checkpoints.first_step if self._checkpoints else 0,
                loss=manifest.loss,
                step_seconds=seconds,
                last_step=self._step_end.last_step,
                eval_loss=values.get("eval_loss"),
                values=values,
                stage_seconds=self._stage_times.usual,
            )
        )

    def _publish(self, measurements: Measurements) -> None:
        if self._folder and self._parallel.rank == 0:
            self._folder.store_measurements(measurements)
        self._callbacks.measured(measurements)

    def _evaluate(self) -> dict[str, float]:
        with self._clock.doing(Activity.EVALUATION):
            return evaluate(
                self._engine,
                self._training,
                self._settings,
                self._parallel,
                self._evaluation_reader,
                self._callbacks.tick,
            )

    def _checkpoint(self) -> None:
        """Saves this step, unless it is saved already."""
        if self._saved_step == self._manifest.step:
            return
        with self._clock.doing(Activity.CHECKPOINT):
            if self._checkpoints:
                self._checkpoints.finish()
            # A finite loss says nothing about the update that followed it.
            if self._sum(not self._state.weights_are_finite())[0]:
                raise self._diverged(f"the weights after step {self._manifest.step} are")
            if self._checkpoints:
                self._checkpoints.save(self._state, self._manifest)
        self._saved_step, self._saved_at = self._manifest.step, time.perf_counter()

    def _resume(self, checkpoints: CheckpointManager) -> None:
        """Loads the newest checkpoint, if any, and finishes its step, which was saved before that."""
        manifest = self._manifest
        if not (saved := checkpoints.resume(self._state, manifest)):
            return
        manifest.step, manifest.samples, manifest.loss = saved.step, saved.samples, saved.loss
        manifest.best, self._saved_step = saved.best if self._settings.keep_best else None, saved.step
        self._report()
        if self._log:
            for line in checkpoints.folder.logged():
                self._meter.losses.add(line["step"], line["loss"])
        self._step_end.finish_resumed()

    def _sum(self, *terms: float) -> list[float]:
        totals = torch.tensor(terms, dtype=torch.float64)
        if self._parallel.dims.devices > 1:
            dist.all_reduce(totals, group=self._parallel.host_group)
        return totals.tolist()

    def _diverged(self, subject: str) -> UserError:
        return UserError(
            f"{subject} not finite, so training stopped and no checkpoint was replaced; lower the "
            "learning rate, set training.maxGradNorm, or look for a bad sample",
            "NonFiniteLoss",
        )
