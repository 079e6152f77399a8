"""Plays the pods of the GPU jobs, which the sandbox holds: they trace, train, finish and meet bad nodes."""

import json
import time
from collections import Counter

from autostage.operator.core.job import Job
from autostage.operator.core.objects import key_of
from autostage.operator.kube.client import CONFIG_MAPS, JOBS, PODS
from tests.operator.fixtures import exited, graph

_PERIOD_SECONDS = 3
_GRAPH = graph().pack()
_XID = exited(1, {"reason": "BadNode", "message": "Xid 79: the GPU has fallen off the bus"})


class Players:
    def __init__(self, api, auditor):
        self._api, self._auditor = api, auditor
        self._steps, self._last = Counter(), 0
        self.bad_nodes, self.pace = set(), 1
        self.jobs = []
        """As last seen."""

    def play(self):
        if time.monotonic() - self._last < _PERIOD_SECONDS:
            return
        self.jobs = [Job(raw) for raw in self._api.items(JOBS.path())] or self.jobs
        for job in self.jobs:
            if job.raw["spec"]["devices"]["type"] != "gpu":
                continue
            if job.status.phase == "Tracing":
                self._report(job, graph=_GRAPH)
            elif job.status.phase == "Running":
                self._train(job, _PERIOD_SECONDS)
        self._last = time.monotonic()

    def _train(self, job, seconds):
        names = job.status.plan.pod_names
        pods = [pod for pod in self._auditor.pods if job.owns(pod) and pod["metadata"]["name"] in names]
        live = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        if stricken := [pod for pod in live if pod["spec"]["nodeName"] in self.bad_nodes]:
            self._end(stricken[0], _XID)
            return
        if len(pods) < len(names) or any("deletionTimestamp" in pod["metadata"] for pod in pods):
            return
        step_seconds, total = job.status.plan.step_seconds, job.raw["spec"]["training"]["steps"]
        self._steps[job.uid] = step = min(
            self._steps[job.uid] + int(self.pace * seconds / step_seconds), total
        )
        progress = {"attempt": job.status.attempt, "step": step, "loss": 1, "stepSeconds": step_seconds}
        self._report(job, progress=json.dumps({"version": 1, **progress}))
        for pod in live if step == total else ():
            self._end(pod, exited(0))

    def _report(self, job, **data):
        self._api.call("PATCH", CONFIG_MAPS.path(job.namespace, job.report_name), {"data": data})

    def _end(self, pod, status):
        self._api.call("PATCH", f"{PODS.path(*key_of(pod))}/status", {"status": status})
