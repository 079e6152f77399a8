"""Blanks the fields of a job's spec that the planner ignores, so that similar jobs make equal requests.

`PlannerPool` caches responses by request. A field that is not listed here reaches the planner, so leaving a
new one out can only cost cache hits.
"""

from autostage.api.resources.job import Devices, JobSpec, TrainingSettings

IGNORED_FIELDS = (
    "entrypoint",
    "params",
    "code",
    "output",
    "queue",
    "template",
    "suspend",
    "backoff_limit",
    "active_deadline_seconds",
    "ttl_seconds_after_finished",
)
"""Fields of `spec`. What they imply for a plan reaches the planner in the graph and the topology."""
IGNORED_SETTINGS = (
    "seed",
    "shuffle",
    "fuse",
    "max_grad_norm",
    "checkpoint_every_steps",
    "keep_checkpoints",
    "eval_every_steps",
    "epochs",
    "keep_best",
    "ema_decay",
    "log_to",
    "loader_workers",
    "peer_timeout_seconds",
    "stall_timeout_seconds",
)
"""Fields of `spec.training`."""
_BLANK = JobSpec(entrypoint="job:job", training=TrainingSettings(steps=1, global_batch_size=1))


def spec_for_estimate(spec: JobSpec, most_devices: int) -> JobSpec:
    """Returns the spec for predicting a step time, which does not depend on whether stages are compiled."""
    return _blanked(spec, most_devices, compile=None, steps=1)


def spec_for_attempt(spec: JobSpec, most_devices: int) -> JobSpec:
    """Returns the spec for a plan that may run, so the planner must also decide whether to compile.

    Only an unpinned job's length counts for that. It is rounded down to a power of two, so that jobs of
    about one length make equal requests. With `epochs`, the graph has the length.
    """
    training = spec.training
    steps = training.steps and 2 ** (training.steps.bit_length() - 1) if training.compile is None else 1
    return _blanked(spec, most_devices, compile=training.compile, steps=steps)


def _blanked(spec: JobSpec, most_devices: int, compile: bool | None, steps: int | None) -> JobSpec:
    fields = {name: getattr(_BLANK, name) for name in IGNORED_FIELDS}
    settings = {name: getattr(_BLANK.training, name) for name in IGNORED_SETTINGS}
    training = spec.training.model_copy(update=settings | {"compile": compile, "steps": steps})
    devices = Devices.model_validate(spec.devices.model_dump() | {"max": most_devices})
    return spec.model_copy(update=fields | {"training": training, "devices": devices})
