"""The command of trace, stage and aggregator pods: `python -m autostage.runtime.pod`."""

import argparse
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from prometheus_client import start_http_server
from pydantic import ValidationError

from autostage.api.documents.assignment import METRICS_PORT, POD_IP_VARIABLE, Assignment
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.reports import (
    AGGREGATOR_LOST,
    BAD_NODE,
    CUDA_ERROR,
    GRAPH_KEY,
    MAX_MESSAGE_LENGTH,
    NCCL_ERROR,
    NO_GPU,
    OUT_OF_MEMORY,
    PEER_LOST,
    STEPS_KEY,
    STOPPED,
    TERMINATION_LOG,
    Failure,
    Progress,
    steps_trained,
)
from autostage.api.errors import UserError
from autostage.runtime.host.interfaces import use_interface_of
from autostage.runtime.launcher import launcher
from autostage.runtime.launcher.folder_check import check_early
from autostage.runtime.reporting.config_map import ProgressReporter, ReportConfigMap
from autostage.runtime.reporting.prometheus import PodMetrics

_LOG_SECONDS = 5.0
# Any other failure follows from the job itself, and another attempt would repeat it.
_WORTH_RETRYING = {
    *(PEER_LOST, STOPPED, "UserCodeError", "ProcessDied", OUT_OF_MEMORY, "RuntimeFailed"),
    *("CheckpointFailed", "OutputFailed", "ReportFailed", "DownloadFailed", "Stalled"),
    *(AGGREGATOR_LOST, BAD_NODE, NO_GPU, CUDA_ERROR, NCCL_ERROR),
}


class StageObserver:
    """Sends progress to the log, to Prometheus and, from the first pod, to the operator."""

    def __init__(self, assignment: Assignment, reporter: ProgressReporter | None, pod: int = 0) -> None:
        self._reporter, self._logged = reporter, 0.0
        self._metrics = PodMetrics(assignment, pod)
        self.registry = self._metrics.registry
        self.latest: Progress | None = None

    def __call__(self, event: Progress | str) -> None:
        if isinstance(event, str):
            print(event, flush=True)
            return
        self.latest = event
        self._metrics.progressed(event)
        if self._reporter:
            self._reporter.update(event)
        position = f"step {event.step}/{event.last_step}"
        if event.eval_loss is not None:
            print(f"{position}  {event.evaluation_text()}", flush=True)
        if not event.step_seconds:  # an evaluation, or where a resumed run stands
            return
        if event.step == event.last_step or time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            print(f"{position}  loss {event.loss:.4f}  {event.step_seconds:.3f} s", flush=True)

    def measured(self, event: Measurements | launcher.CheckpointSaved) -> None:
        self._metrics.measured(event)
        if self._reporter and isinstance(event, Measurements):
            self._reporter.measurements = event


def trace(assignment: Assignment) -> None:
    check_early(assignment)
    graph = launcher.trace(assignment)
    if assignment.report:
        steps = {STEPS_KEY: str(graph.steps)} if graph.steps else {}
        ReportConfigMap(assignment.report).put({GRAPH_KEY: graph.pack(), **steps})
    print(f"Traced {len(graph.ops):,} ops.")


def train(assignment: Assignment, pod: int) -> None:
    address = os.environ.get(POD_IP_VARIABLE, "127.0.0.1")
    reporter, output = None, Path(assignment.output_dir) if assignment.output_dir else None
    if assignment.report and pod == 0:
        reporter = ProgressReporter(ReportConfigMap(assignment.report), output)
    observer = StageObserver(assignment, reporter, pod)
    start_http_server(METRICS_PORT, address, observer.registry)  # It answers /healthz too.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = (
        socket.create_server((address, assignment.rendezvous_port), family=family) if pod == 0 else None
    )
    try:
        launcher.train(assignment, pod, listener, observer, observer.measured)
    finally:
        if reporter:
            reporter.close()
    if pod == 0 and observer.latest:
        print(f"The job {steps_trained(observer.latest.first_step, observer.latest.step)}.")
    if assignment.output_dir:
        print(f"The model is in {assignment.output_dir}/model.")


def aggregate(assignment: Assignment, index: int) -> None:
    print(f"Aggregator {index} adds up the gradients of attempt {assignment.attempt}.", flush=True)
    launcher.aggregate(assignment, index, lambda event: print(event, flush=True))
    print("The ranks have left.")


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
    parser.add_argument("task", choices=["trace", "train", "aggregate"])
    parser.add_argument("assignment", type=Path)
    parser.add_argument("--pod", type=int, default=0, help="index into the plan's pods, or its aggregators")
    arguments = parser.parse_args()
    try:
        assignment = _read(arguments.assignment)
        use_interface_of(os.environ.get(POD_IP_VARIABLE, ""))
        launcher.warm_up()
        if arguments.task == "trace":
            trace(assignment)
        elif arguments.task == "aggregate":
            aggregate(assignment, arguments.pod)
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
