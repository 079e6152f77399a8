"""On import, times each check. If asked to, it first replaces it with the answer that the demo job gets."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from autostage.runtime.capture.export import exporter
from autostage.runtime.capture.sizes import SymbolicSizes
from autostage.runtime.checkpoint import manager, python_values
from autostage.runtime.checkpoint.formats import version_2
from autostage.runtime.checkpoint.state import TrainingState
from autostage.runtime.data import samples
from autostage.runtime.distributed.weight_hooks import WeightHooks
from autostage.runtime.division.verdict import DivisionVerdict
from autostage.runtime.loader.dispatcher import BatchDispatcher
from autostage.runtime.optim.divisibility import OptimizerFacts
from autostage.runtime.tracer import trace
from autostage.runtime.trainer import loop
from benchmarks.checks.calls import LOG_VARIABLE, SKIP_VARIABLE, Call

_LOG = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_SKIPS = bool(os.environ.get(SKIP_VARIABLE))
_thread = threading.local()


def _nothing(*_: Any) -> None:
    return None


def _no_context(*_: Any) -> AbstractContextManager[None]:
    return nullcontext()


def _sizes_unchecked(sizes: SymbolicSizes, batch: Any, _: Any) -> Any:
    dimensions = sizes._read(batch)
    return dimensions + tuple(fact(batch, dimensions + (0,) * len(sizes.facts)) for fact in sizes.facts)


_CHECKS: list[tuple[str, Any, str, Callable[..., Any]]] = [
    ("division of the batch", trace, "decide_division", lambda *_: DivisionVerdict()),
    ("optimizer", trace, "inspect_optimizer", lambda *_: OptimizerFacts(fused=True)),
    ("optimizer", TrainingState, "require_savable", _nothing),
    ("data", samples.SampleStream, "_reads_depend_on_each_other", lambda _: False),
    ("data", BatchDispatcher, "if_needed", _nothing),
    ("data", samples, "as_one_process", _no_context),
    ("data", samples, "seeded_entropy", _no_context),
    ("run's identity", loop, "IdentifiedJob", _nothing),
    ("run's identity", manager, "take_over", _nothing),
    (
        "variables",
        python_values,
        "Variables",
        lambda *_: SimpleNamespace(values=tuple, flags=dict, after_step=_nothing),
    ),
    ("batch against the trace", SymbolicSizes, "values_of", _sizes_unchecked),
    ("hooks on weights", WeightHooks, "step", _no_context),
    ("checkpoints", version_2, "checksum", lambda *_: 0),
    ("checkpoints", TrainingState, "weights_are_finite", lambda _: True),
]
_DURING_A_TRACE: list[tuple[Any, str, Callable[..., Any]]] = [
    (exporter.LossExporter, "_without_state", lambda _, traced: traced(nullcontext)),
    (exporter, "AutogradUses", _no_context),
]
"""These run inside torch's export, so they can be skipped but not timed."""


@contextmanager
def _timing(check: str) -> Iterator[None]:
    """One check that another calls counts once."""
    outer, _thread.check, began = getattr(_thread, "check", None), check, time.monotonic()
    try:
        yield
    finally:
        _thread.check = outer
        if outer is None:
            Call(check, began, time.monotonic() - began).append_to(_LOG)


@contextmanager
def _timing_both_ends(check: str, context: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        with _timing(check):
            stack.enter_context(context)
        yield
        with _timing(check):
            stack.close()


def _timed(check: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with _timing(check):
            result = function(*arguments)
        return _timing_both_ends(check, result) if isinstance(result, AbstractContextManager) else result

    return call


for _check, _owner, _name, _answer in _CHECKS:
    _real = getattr(_owner, _name)
    setattr(_owner, _name, _timed(_check, _answer if _SKIPS else _real))
for _owner, _name, _answer in _DURING_A_TRACE:
    _real = getattr(_owner, _name)
    setattr(_owner, _name, _answer if _SKIPS else _real)
