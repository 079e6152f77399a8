"""The metrics that a stage pod exports. The scrape adds the job's name, so the series end with the pod.

To add one, list it in `_HELP` and set it in `PodMetrics`.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.reports import Progress
from autostage.runtime.launcher.launcher import CheckpointSaved

_HELP = {
    "training_step": "The latest finished step.",
    "training_target_steps": "The steps that the job is to make.",
    "training_loss": "Loss of the latest step.",
    "training_eval_loss": "Loss of the latest evaluation.",
    "training_learning_rate": "The learning rate of the latest step.",
    "training_grad_norm": "The norm of the latest gradient, before clipping.",
    "training_epoch": "Passes over the data set so far.",
    "training_tokens_per_second": "Of the whole job, in the latest step.",
    "training_value": "A value that the loss or the evaluation names, by its name in metrics.jsonl.",
    "training_step_seconds": "Time of the latest step.",
    "training_predicted_step_seconds": "Time of a step, as the plan predicts it.",
    "training_samples_per_second": "Of the whole job, over the latest steps.",
    "training_peak_flops_ratio": "The model's arithmetic over the peak of all its devices.",
    "training_last_step_timestamp_seconds": "When the latest step ended, or else when the pod started.",
    "training_checkpoint_step": "The step of the newest checkpoint.",
    "training_checkpoint_timestamp_seconds": "When it was saved, or else when this attempt started.",
    "stage_step_seconds": "The time that a stage spends on each activity in a step.",
    "stage_predicted_compute_seconds": "A stage's compute in a step, as the plan predicts it.",
    "stage_memory_bytes": "Peak memory of the stage's fullest device.",
    "stage_predicted_memory_bytes": "Peak memory of the stage's fullest device, as the plan predicts it.",
}
_ACTIVITIES = "compute", "communication", "idle", "data_wait", "checkpoint"
_OWN_GAUGES = {"learning_rate", "grad_norm", "epoch", "tokens_per_second"}
_EXPORTED_OTHERWISE = {"loss", "eval_loss", "seconds", "samples_per_second"}
MOST_NAMES = 32
"""Of steps, and of evaluations. Prometheus drops a whole scrape that has too many series."""
_LONGEST_LABEL_BYTES = 200
"""Likewise for a label that is longer than this, the limit in the chart."""


class PodMetrics:
    """Keeps a pod's Prometheus series up to date from its ranks' progress and measurements."""

    def __init__(self, assignment: Assignment, pod: int) -> None:
        assert assignment.plan
        self.registry, self._plan = CollectorRegistry(), assignment.plan
        self._gauge = cache(self._new_gauge)  # A figure has no series until it has a value.
        plan, settings = self._plan, assignment.spec.training
        self._batch_size = settings.global_batch_size
        self._step_names, self._evaluation_names = set[str](), set[str]()
        self._stages = sorted({plan.dims.position(rank).stage for rank in plan.pods[pod].ranks})
        self._samples = Counter(
            "autostage_training_samples", "Samples in this attempt.", registry=self.registry
        )
        self._set(step=0, step_seconds=0, loss=float("nan"))
        self._set(target_steps=settings.steps, predicted_step_seconds=plan.step_seconds)
        self._gauge("training_last_step_timestamp_seconds").set_to_current_time()
        if assignment.output_dir:
            self.measured(CheckpointSaved(0))
        for index in self._stages:
            stage = plan.stages[index]
            compute = stage.busy_seconds if stage.compute_seconds is None else stage.compute_seconds
            self._set_stage(
                index, predicted_compute_seconds=compute, predicted_memory_bytes=stage.peak_memory_bytes
            )

    def progressed(self, progress: Progress) -> None:
        self._set(
            step=progress.step,
            target_steps=progress.last_step,
            loss=progress.loss,
            eval_loss=progress.eval_loss,
        )
        self._gauge("training_last_step_timestamp_seconds").set_to_current_time()
        if progress.step_seconds:  # not an evaluation, or where a resumed run stands
            self._set(step_seconds=progress.step_seconds)
            self._samples.inc(self._batch_size)
        self._set_values(
            progress.values, self._step_names if progress.step_seconds else self._evaluation_names
        )

    def measured(self, event: Measurements | CheckpointSaved) -> None:
        if isinstance(event, CheckpointSaved):
            self._set(checkpoint_step=event.step)
            self._gauge("training_checkpoint_timestamp_seconds").set_to_current_time()
            return
        self._set(samples_per_second=event.samples_per_second, peak_flops_ratio=event.peak_flops_ratio)
        for index in self._stages:
            ranks = self._plan.dims.ranks_of_stage(index)
            self._set_stage(index, memory_bytes=max(event.memory_bytes[rank] for rank in ranks))
            for activity in _ACTIVITIES:
                seconds = getattr(event.stages[index], f"{activity}_seconds")
                self._gauge("stage_step_seconds", ("stage", "activity")).labels(index, activity).set(seconds)

    def _set(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._gauge(f"training_{name}").set(value)

    def _set_values(self, values: Mapping[str, float], exported: set[str]) -> None:
        for name, value in values.items():
            if name in _OWN_GAUGES:
                self._set(**{name: value})
            elif name not in _EXPORTED_OTHERWISE and (name in exported or len(exported) < MOST_NAMES):
                exported.add(name)
                self._gauge("training_value", ("name",)).labels(_label(name)).set(value)

    def _set_stage(self, stage: int, **values: float) -> None:
        for name, value in values.items():
            self._gauge(f"stage_{name}", ("stage",)).labels(stage).set(value)

    def _new_gauge(self, name: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(f"autostage_{name}", _HELP[name], labels, registry=self.registry)


def _label(name: str) -> str:
    """Returns the name as valid UTF-8, or if that is too long its start and a checksum."""
    text = name.encode(errors="backslashreplace")
    if len(text) <= _LONGEST_LABEL_BYTES:
        return text.decode()
    return f"{text[: _LONGEST_LABEL_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(text):08x}"
