"""Keeps this node's GPUs and links in an annotation on its Node. The node's name is in NODE_NAME."""

import argparse
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import GPUS_ANNOTATION, NodeGpus
from autostage.runtime.host import api_server
from autostage.runtime.topology.nvml import read_gpus
from autostage.runtime.topology.smi_matrix import read_matrix

RESTART_AFTER_SECONDS = 600.0
"""Time for a driver upgrade to finish. A container that starts in the middle of one may get no NVML."""


class TopologyAgent:
    """Reads the node's GPUs at intervals, and patches the annotation when they change."""

    def __init__(self, node: str, read: Callable[[], NodeGpus], restart_after_seconds: float) -> None:
        self._node, self._read, self._restart_after_seconds = node, read, restart_after_seconds
        self._path = f"/api/v1/nodes/{quote(node, safe='')}"
        self._said: dict[str, str] = {}

    def run(self, interval_seconds: float) -> None:
        """Returns once the GPUs that it used to read have been out of reach for too long."""
        pause_seconds, deadline = 0.5, math.inf
        while True:
            if record := self._record():
                deadline = time.monotonic() + self._restart_after_seconds
            elif time.monotonic() > deadline:
                # The container keeps the library and the devices that it started with.
                print("Ending, since after a driver upgrade only a new container finds the GPUs.", flush=True)
                return
            if self._publish(record):
                pause_seconds, wait_seconds = 0.5, interval_seconds
            else:
                wait_seconds = pause_seconds = min(2 * pause_seconds, interval_seconds)
            time.sleep(wait_seconds * random.uniform(0.8, 1))  # Or a whole cluster would call at once.

    def _record(self) -> str | None:
        try:
            gpus = self._read()
        except UserError as error:
            self._say("gpus", f"Node {self._node} gets no record: {error}")
            return None
        lost = f", and {gpus.unreadable_gpus} more that do not answer" if gpus.unreadable_gpus else ""
        self._say("gpus", f"GPUs on node {self._node}: {len(gpus.gpus)}{lost}.")
        return gpus.model_dump_json(exclude_none=True)

    def _publish(self, record: str | None) -> bool:
        try:
            annotations = api_server.get_metadata(self._path).get("annotations") or {}
            if annotations.get(GPUS_ANNOTATION) != record:
                api_server.merge_patch(self._path, {"metadata": {"annotations": {GPUS_ANNOTATION: record}}})
                print(f"{'Wrote' if record else 'Removed'} the annotation {GPUS_ANNOTATION}.", flush=True)
        except api_server.NoCredentials:
            raise
        except OSError as error:
            self._say("server", f"warning: cannot get or patch node {self._node}, and will retry: {error}")
            return False
        self._said.pop("server", None)
        return True

    def _say(self, subject: str, message: str) -> None:
        """Prints the message, unless it is the last one that was printed on this subject."""
        if self._said.get(subject) != message:
            self._said[subject] = message
            print(message, flush=True)


def _serve(agent: TopologyAgent, interval_seconds: float) -> None:
    try:
        agent.run(interval_seconds)
    except api_server.NoCredentials as error:
        print(f"error: {error}; the agent runs in a pod with a ServiceAccount token", file=sys.stderr)
    except Exception:
        traceback.print_exc()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m autostage.runtime.topology.agent", description=__doc__)
    parser.add_argument(
        "--from-file", type=Path, metavar="PATH", help="publish saved `nvidia-smi topo -m` output, not NVML's"
    )
    parser.add_argument("--interval", type=float, default=60, metavar="SECONDS", help="between readings")
    arguments = parser.parse_args()
    if not (node := os.environ.get("NODE_NAME")):
        parser.error("NODE_NAME is not set; fill it from spec.nodeName with the downward API")
    if not 0 < arguments.interval < math.inf:
        parser.error("--interval must be a number of seconds above 0")
    if arguments.from_file:
        agent = TopologyAgent(node, partial(read_matrix, arguments.from_file), math.inf)
    else:
        agent = TopologyAgent(node, read_gpus, RESTART_AFTER_SECONDS)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # A call into a hung driver never returns, and Python handles signals only between calls.
    worker = threading.Thread(target=_serve, args=(agent, arguments.interval), daemon=True)
    worker.start()
    while worker.is_alive():
        worker.join(1)
    return 1


if __name__ == "__main__":
    sys.exit(main())
