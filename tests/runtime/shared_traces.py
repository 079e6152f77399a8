"""Lets ranks inherit their trace from the fork server, in tests whose subject is not the trace.

Tracing is most of a short run, and it is the same on every rank and under every plan. The graph still comes
from a trace of its own, and each rank still checks the plan's fingerprint. Every model that is trained this
way also needs a test in which the ranks trace it themselves.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from autostage.api.documents.assignment import Assignment
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.parallel import engine
from autostage.runtime.tracer.trace import capture, training_layout
from tests.runtime import harness

# Loading these changes nothing in the server, and their programs hold no hook or attribute of the model.
_SHAREABLE = tuple(
    f"tests.runtime.jobs.{prefix}"
    for prefix in (
        "zoo:",
        "long_contexts:",
        "language_models:",
        "faults:misbehaving",
        "faults:killed_while_saving",
    )
)


def _request(test_process):
    return Path(tempfile.gettempdir(), f"autostage-shared-trace-{test_process}.json")


@contextmanager
def asked_for(assignment):
    """In the test's process, while it starts the ranks."""
    request = _request(os.getpid())
    if assignment.spec.entrypoint.startswith(_SHAREABLE):
        request.write_text(assignment.model_dump_json())
    try:
        yield
    finally:
        request.unlink(missing_ok=True)


def serve():
    """In the fork server."""
    server, request, traces = os.getpid(), _request(os.getppid()), {}

    def prepare():
        if os.getpid() != server:
            return
        engine.capture = capture
        if not request.exists():
            return
        assignment = Assignment.from_json(request.read_text())
        key = harness.trace_key(assignment.spec)
        if key not in traces:
            traces[key] = _captured(assignment)
        _, fixed_batch_size = traces[key]
        if not fixed_batch_size:  # That size would depend on the pins.
            engine.capture = lambda *_: traces[key]

    os.register_at_fork(before=prepare)


def _captured(assignment):
    spec, training = assignment.spec, harness.training_of(assignment)
    model = build_deferred(training.model, spec.training.seed).model
    return capture(
        LossExporter(training, model, training_layout(training, spec), spec.training.precision), spec
    )
