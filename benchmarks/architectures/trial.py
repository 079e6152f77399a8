"""Takes one architecture through the tracer, the planner and real ranks."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime import local
from autostage.runtime.launcher import launcher
from autostage.runtime.verification.check import STEPS, TOLERANCE

_ROOT = Path(__file__).parents[2]
_PACKAGE = "benchmarks.architectures"
_PINS = (
    {"stages": 2, "replicas": 1, "microbatches": 2},
    {"stages": 2, "replicas": 1},
    {"stages": 1, "replicas": 2},
    {"stages": 1, "replicas": 1},
)
"""The first that the planner accepts is taken."""

Verdict = Literal["exact", "within rounding", "wrong", "crashed", "timed out", "not shrunk"]


@dataclass
class Outcome:
    """How one architecture's split compared with the plain loop."""

    name: str
    verdict: Verdict
    """`within rounding` is above the tolerance in fp32 and within it in fp64, as when a near tie flips."""
    is_split: bool = False
    error: float | None = None
    cause: str = ""


class _TimedOut(BaseException):
    pass


def spec_of(params: dict[str, Any], pins: dict[str, int]) -> JobSpec:
    return JobSpec.model_validate(
        {
            "entrypoint": f"{_PACKAGE}.jobs:job",
            "params": params,
            "training": {"steps": STEPS, "globalBatchSize": 8, "shuffle": False, "compile": False},
            "devices": {"type": "cpu"},
            "parallelism": {"tensor": 1, **pins},
        }
    )


def start() -> None:
    """Every child is forked from one server, which has imported torch and transformers."""
    local.start(spec_of({}, {}), preload=["transformers.modeling_utils", f"{_PACKAGE}.reference"])


def attempt(name: str, limit_seconds: int) -> Outcome:
    try:
        with _time_limit(limit_seconds):
            try:
                params = launcher.call(f"{_PACKAGE}.reference:shrink", name, spec_of({}, {}).training)
            except UserError as error:
                if error.reason == STOPPED:
                    raise
                params = error.message
            return (
                Outcome(name, "not shrunk", cause=params) if isinstance(params, str) else _judge(name, params)
            )
    except _TimedOut:
        return Outcome(name, "timed out", cause=f"after {limit_seconds} s")
    except UserError as error:
        if error.reason == STOPPED:
            raise KeyboardInterrupt from None
        return Outcome(name, "crashed", cause=error.message)


def _judge(name: str, params: dict[str, Any]) -> Outcome:
    outcome = _train(name, params)
    if outcome.verdict == "wrong":
        wide = _train(name, {**params, "in_fp64": True})
        outcome.cause = f"in fp64 the error is {wide.error:.1e}. {outcome.cause}".strip()
        if wide.verdict == "exact" and wide.is_split == outcome.is_split:
            outcome.verdict = "within rounding"
    return outcome


def _train(name: str, params: dict[str, Any]) -> Outcome:
    jobs = [Assignment(name="trial", spec=spec_of(params, pins), code_dirs=[str(_ROOT)]) for pins in _PINS]
    graph, refusals = launcher.trace(jobs[0]), list[UserError]()
    for job in jobs:
        try:
            plan = placement.plan(graph, local.this_machine(job.spec), job.spec)
            break
        except UserError as refusal:
            refusals.append(refusal)
    else:
        raise refusals[-1]
    with tempfile.TemporaryDirectory(prefix="autostage-architecture-") as folder:
        local.train(job, plan, Path(folder), lambda _: None)
        error = launcher.call(f"{_PACKAGE}.reference:compare", job.spec, Path(folder))
    is_split = len(plan.stages) == 2
    cause = "" if is_split else graph.whole_reason or refusals[1].message
    return Outcome(name, "exact" if error <= TOLERANCE else "wrong", is_split, error, cause)


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    """The launcher ends its children as the exception passes."""

    def expire(*_: object) -> None:
        raise _TimedOut

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
