"""Reads and writes the job's report ConfigMap with the pod's own token."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from autostage.api.documents.assignment import ReportTarget
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.output_files import GRAPH_FILE
from autostage.api.documents.reports import GRAPH_KEY, MEASUREMENTS_KEY, PROGRESS_KEY, Progress
from autostage.api.encoding.packing import unpack
from autostage.api.errors import UserError
from autostage.runtime.host import api_server
from autostage.runtime.output.folder import store_report

_REPORT_SECONDS = 2.0


class ReportConfigMap:
    """The ConfigMap through which a pod gives the operator its graph, progress and measurements."""

    def __init__(self, target: ReportTarget) -> None:
        self._target = target
        self._path = f"/api/v1/namespaces/{target.namespace}/configmaps/{target.name}"

    def copy_graph(self, folder: Path) -> None:
        """Copies the graph to the output folder, so that a report can be made after the job is deleted."""
        with suppress(OSError, KeyError, ValueError):
            store_report(folder, GRAPH_FILE, unpack(api_server.get_data(self._path)[GRAPH_KEY]).decode())

    def put(self, data: dict[str, str], patience_seconds: float = 60) -> None:
        """Writes the keys, with retries: a new RoleBinding takes a moment, and the server may restart."""
        deadline = time.monotonic() + patience_seconds
        while True:
            try:
                return api_server.merge_patch(self._path, {"data": data})
            except OSError as error:
                if isinstance(error, api_server.NoCredentials) or time.monotonic() > deadline:
                    raise UserError(
                        f"the pod cannot write to ConfigMap {self._target.name}: {error}; it needs its "
                        "ServiceAccount token and a route to the API server",
                        "ReportFailed",
                    ) from None
                time.sleep(1)


class ProgressReporter:
    """Sends the latest progress every few seconds. Training never waits for the API server."""

    def __init__(self, reporter: ReportConfigMap, output: Path | None = None) -> None:
        self._reporter, self._lacks_graph = reporter, output
        self.measurements: Measurements | None = None
        """The latest. They go with the next progress."""
        self._sent_measurements: Measurements | None = None
        self._latest: Progress | None = None
        self._sent: Progress | None = None
        self._warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def update(self, progress: Progress) -> None:
        if latest := self._latest:
            eval_loss = latest.eval_loss if progress.eval_loss is None else progress.eval_loss
            seconds = progress.step_seconds or latest.step_seconds
            progress = progress.model_copy(update={"eval_loss": eval_loss, "step_seconds": seconds})
        self._latest = progress

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._send(patience_seconds=10)

    def _run(self) -> None:
        while not self._closing.wait(_REPORT_SECONDS):
            self._send(patience_seconds=0)

    def _send(self, patience_seconds: float) -> None:
        latest = self._latest
        if latest is None or latest is self._sent:
            return
        if self._lacks_graph:
            self._reporter.copy_graph(self._lacks_graph)
            self._lacks_graph = None
        data, measurements = {PROGRESS_KEY: latest.model_dump_json()}, self.measurements
        if measurements and measurements is not self._sent_measurements:
            data[MEASUREMENTS_KEY] = measurements.pack()
        try:
            self._reporter.put(data, patience_seconds)
            self._sent, self._sent_measurements, self._warned = latest, measurements, False
        except UserError as error:
            if not self._warned:
                print(f"warning: {error}", file=sys.stderr)
            self._warned = True
