"""The faults. Each is a generator that does its harm, yields how long that lasts, and then mends it.

One that finds nothing to harm returns without yielding, and does not count.
"""

import random
from contextlib import suppress

import psutil

from autostage.api.hardware.node_faults import FAULTS_ANNOTATION
from autostage.operator.core.objects import key_of
from autostage.operator.kube.client import CONFIG_MAPS, JOBS, NODES, PODS, QUEUES, Kind
from tests.chaos.auditor import gpus_of
from tests.e2e.admission_chain import denial
from tests.e2e.gating import component
from tests.operator.driving import operator_process

NAMESPACES = Kind("v1", "Namespace")
DECK = {
    "delete_a_pod": 50,
    "evict_a_pod": 30,
    "force_a_pod_out": 20,
    "stop_a_pod_that_really_trains": 9,
    "drain_a_node": 30,
    "break_a_node": 25,
    "deny_by_policy": 25,
    "deny_by_webhook": 25,
    "fail_requests": 30,
    "suspend_a_job": 20,
    "edit_the_code": 10,
    "edit_a_queue": 13,
    "kill_the_operator": 8,
    "kill_the_api_server": 2,
    "delete_a_namespace": 3,
}


class Faults:
    def __init__(self, cluster, api, auditor, players, teams, nodes, seed):
        self._cluster, self._api, self._auditor, self._players = cluster, api, auditor, players
        self._teams, self._nodes, self._random = teams, nodes, random.Random(seed)
        self._spare = [f"{team}-spare" for team in teams]
        self._denied, self._codes = [], []

    def review(self, request):
        """The webhook, for the operator's requests."""
        if request["resource"]["resource"] == "pods" and request["namespace"] in self._denied:
            return denial("image scan is still pending") if request["operation"] == "CREATE" else None
        # Not the seeded generator, which would then depend on the number of requests.
        if (codes := list(self._codes)) and random.random() < 0.5:
            return denial("injected", code=codes[0], details={"retryAfterSeconds": 1})
        return None

    def delete_a_pod(self):
        if (pod := self._held_pod()) and self._api.call("DELETE", PODS.path(*key_of(pod))):
            yield 0

    def evict_a_pod(self):
        if (pod := self._held_pod()) and self._evict(pod):
            yield 0

    def force_a_pod_out(self):
        if (pod := self._held_pod()) and self._api.call(
            "DELETE", PODS.path(*key_of(pod)), {"gracePeriodSeconds": 0}
        ):
            yield 0

    def stop_a_pod_that_really_trains(self):
        training = [job for job in self._players.jobs if job.name == "real" and job.status.phase == "Running"]
        if job := self._pick([job for job in training if job.status.scheduling.training_since]):
            options = self._random.choice([{}, {"gracePeriodSeconds": 0}])
            if self._api.call("DELETE", PODS.path(job.namespace, job.status.plan.pods[-1].name), options):
                yield 0

    def drain_a_node(self):
        node = self._random.choice(self._nodes)
        if self._api.call("PATCH", NODES.path("", node), {"spec": {"unschedulable": True}}):
            for pod in self._auditor.pods:
                if pod["spec"].get("nodeName") == node and gpus_of(pod):
                    self._evict(pod)
            yield self._random.uniform(2, 8)
            yield from self._mend(NODES.path("", node), {"spec": {"unschedulable": False}})

    def break_a_node(self):
        self._players.bad_nodes.add(node := self._random.choice(self._nodes))
        yield self._random.uniform(3, 10)
        self._players.bad_nodes.discard(node)
        yield 10
        yield from self._mend(NODES.path("", node), {"metadata": {"annotations": {FAULTS_ANNOTATION: None}}})

    def deny_by_policy(self):
        path = NAMESPACES.path("", self._random.choice(self._teams))
        if self._api.call("PATCH", path, {"metadata": {"labels": {"freeze": "on"}}}):
            yield self._random.uniform(2, 8)
            yield from self._mend(path, {"metadata": {"labels": {"freeze": None}}})

    def deny_by_webhook(self):
        self._denied.append(namespace := self._random.choice(self._teams))
        yield self._random.uniform(2, 8)
        self._denied.remove(namespace)

    def fail_requests(self):
        self._codes.append(code := self._random.choice([409, 429, 500, 502, 503]))
        yield self._random.uniform(1, 4)
        self._codes.remove(code)

    def suspend_a_job(self):
        job = self._pick(
            [job for job in self._players.jobs if not job.status.finished and job.name != "real"]
        )
        if job and self._api.call("PATCH", JOBS.path(*job.key), {"spec": {"suspend": True}}):
            yield self._random.uniform(1, 6)
            yield from self._mend(JOBS.path(*job.key), {"spec": {"suspend": False}})

    def edit_the_code(self):
        code = {"data": {"gated.py": f"raise SystemExit('experiment {self._random.random()}')"}}
        if self._api.call("PATCH", CONFIG_MAPS.path(self._random.choice(self._teams), "code"), code):
            yield 0

    def edit_a_queue(self):
        spec = {"weight": self._random.randint(1, 3), "gpus": {"guaranteed": self._random.randint(4, 8)}}
        if self._api.call("PATCH", QUEUES.path("", self._random.choice(self._teams)), {"spec": spec}):
            yield 0

    def kill_the_operator(self):
        with suppress(ValueError, psutil.Error):  # It is not back yet.
            operator_process(self._cluster).kill()
            yield 0

    def kill_the_api_server(self):
        with suppress(ValueError, psutil.Error):
            component(self._cluster, "kube-apiserver").kill()
            yield 0

    def delete_a_namespace(self):
        if self._api.call("DELETE", NAMESPACES.path("", self._spare[-1])):
            self._spare.pop()
            yield 0

    def _pick(self, choices):
        return self._random.choice(choices) if choices else None

    def _held_pod(self):
        live = (
            pod for pod in self._auditor.pods if gpus_of(pod) and "deletionTimestamp" not in pod["metadata"]
        )
        return self._pick(sorted(live, key=key_of))

    def _evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": key_of(pod)[1]}}
        return self._api.call("POST", f"{PODS.path(*key_of(pod))}/eviction", eviction)

    def _mend(self, path, patch):
        """Unless the object has gone."""
        while not self._api.call("PATCH", path, patch):
            if self._api.status == 404:
                return
            yield 1
