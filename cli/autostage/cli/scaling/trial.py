"""A short real run of one point."""

import tempfile
from pathlib import Path

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.plan import Plan
from autostage.runtime import local

_DEFAULT_STEPS = 20
_STEPS_PER_WORKER = 6
"""Each loader worker reads two batches ahead, which would hide a slow data set in a shorter run."""


def run_trial(assignment: Assignment, plan: Plan, steps: int | None) -> Measurements:
    spec = assignment.spec
    steps = steps or max(_DEFAULT_STEPS, _STEPS_PER_WORKER * spec.training.loader_workers)
    short = spec.model_copy(
        update={
            "entrypoint": "autostage.runtime.entrypoint:call_for_trial",
            "params": {
                "entrypoint": spec.entrypoint,
                "params": spec.params,
                "settings": spec.training.model_dump(),
            },
            "training": spec.training.for_trial(steps),
        }
    )
    events: list[object] = []
    with tempfile.TemporaryDirectory(prefix="autostage-scale-") as scratch:
        trial = assignment.model_copy(update={"spec": short})
        local.train(trial, plan, Path(scratch), lambda _: None, events.append)
    return [event for event in events if isinstance(event, Measurements)][-1]
