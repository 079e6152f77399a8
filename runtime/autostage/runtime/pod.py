"""The command of trace and stage pods: `python -m autostage.runtime.pod`."""

import argparse
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server
from pydantic import ValidationError

from autostage.api.assignment import METRICS_PORT, POD_IP_VARIABLE, Assignment
from autostage.api.errors import UserError
from autostage.api.reports import (
    GRAPH_KEY,
    MAX_MESSAGE_LENGTH,
    OUT_OF_MEMORY,
    PEER_LOST,
    STOPPED,
    TERMINATION_LOG,
    Failure,
    Progress,
)
from autostage.runtime.process import launcher
from autostage.runtime.reporter import ProgressReporter, Reporter

_LOG_SECONDS = 5.0
# Any other failure follows from the job itself, and another attempt would repeat it.
_WORTH_RETRYING = {
    *(PEER_LOST, STOPPED, "UserCodeError", "ProcessDied", OUT_OF_MEMORY, "RuntimeFailed"),
    *("CheckpointFailed", "OutputFailed", "ReportFailed", "NoGPU", "DownloadFailed", "Stalled"),
}


class StageObserver:
    """Sends progress to the log, to Prometheus and, from the first pod, to the operator."""

    def __init__(self, assignment: Assignment, reporter: ProgressReporter | None) -> None:
        self._settings, self._reporter, self._logged = assignment.spec.training, reporter, 0.0
        self.registry = registry = CollectorRegistry()
        self._step = Gauge("autostage_training_step", "The latest finished step.", registry=registry)
        self._loss = Gauge("autostage_training_loss", "Loss of the latest step.", registry=registry)
        self._seconds = Gauge(
            "autostage_training_step_seconds", "Time of the latest step.", registry=registry
        )
        self._samples = Counter("autostage_training_samples", "Samples in this attempt.", registry=registry)
        self._loss.set(float("nan"))

    def __call__(self, event: Progress | str) -> None:
        if isinstance(event, str):
            print(event, flush=True)
            return
        self._step.set(event.step)
        self._loss.set(event.loss)
        if self._reporter:
            self._reporter.update(event)
        position = f"step {event.step}/{self._settings.steps}"
        if event.eval_loss is not None:
            print(f"{position}  eval loss {event.eval_loss:.4f}", flush=True)
        if not event.step_seconds:  # an evaluation, or where a resumed run stands
            return
        self._seconds.set(event.step_seconds)
        self._samples.inc(self._settings.global_batch_size)
        if event.step == self._settings.steps or time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            print(f"{position}  loss {event.loss:.4f}  {event.step_seconds:.3f} s", flush=True)


def trace(assignment: Assignment) -> None:
    graph = launcher.trace(assignment)
    if assignment.report:
        Reporter(assignment.report).put(GRAPH_KEY, graph.pack())
    print(f"Traced {len(graph.ops):,} ops.")


def train(assignment: Assignment, pod: int) -> None:
    address = os.environ.get(POD_IP_VARIABLE, "127.0.0.1")
    reporter = ProgressReporter(Reporter(assignment.report)) if assignment.report and pod == 0 else None
    observer = StageObserver(assignment, reporter)
    start_http_server(METRICS_PORT, address, observer.registry)  # It answers /healthz too.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = (
        socket.create_server((address, assignment.rendezvous_port), family=family) if pod == 0 else None
    )
    try:
        launcher.train(assignment, pod, listener, observer)
    finally:
        if reporter:
            reporter.close()
    if assignment.output_dir:
        print(f"The model is in {assignment.output_dir}/model.")


def _read(path: Path) -> Assignment:
    try:
        return Assignment.from_json(path.read_text())
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"the autostage in this image does not understand {field}; update it to the operator's release",
            "VersionMismatch",
        ) from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["trace", "train"])
    parser.add_argument("assignment", type=Path)
    parser.add_argument("--pod", type=int, default=0, help="index into the plan's pods")
    arguments = parser.parse_args()
    try:
        assignment = _read(arguments.assignment)
        launcher.warm_up()
        if arguments.task == "trace":
            trace(assignment)
        else:
            train(assignment, arguments.pod)
    except UserError as error:
        print(f"{error.details}error: {error}", file=sys.stderr)
        final = error.reason not in _WORTH_RETRYING
        failure = Failure(reason=error.reason, message=error.message[:MAX_MESSAGE_LENGTH], final=final)
        with suppress(OSError), Path(TERMINATION_LOG).open("r+") as log:
            log.write(failure.model_dump_json())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
