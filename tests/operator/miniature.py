"""The whole operator, with its real planner, on a cluster in memory whose clock the test turns.

The cluster keeps its own books, so that what the operator hands out can be checked against them.
"""

import asyncio
import copy
import json
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

from autostage.api.documents.assignment import Assignment
from autostage.api.hardware.cluster_settings import AGGREGATOR_LABEL
from autostage.api.resources.job import API_VERSION, JOB_LABEL, STAGE_LABEL
from autostage.operator.admission.loop import Admission
from autostage.operator.controller.reconciler import Reconciler
from autostage.operator.core.job import ROLE_LABEL, Job
from autostage.operator.core.objects import key_of
from autostage.operator.core.settings import Settings
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import CLAIMS, CONFIG_MAPS, JOBS, NODES, PODS, ApiError, Kind
from autostage.operator.planning.process import PlannerProcess
from autostage.operator.planning.worker import answer
from tests.operator.fixtures import GPU, exited, graph, manifest, node, trainer_status

PRODUCTS = {"A100": "NVIDIA-A100-SXM4-40GB", "H100": "NVIDIA-H100-80GB-HBM3"}
STOP_SECONDS = 10
MODEL = graph()
ONE_GPU_STEP_SECONDS = 0.085


class Killed(BaseException):
    pass


class InProcess(PlannerProcess):
    answers = {}

    async def ask(self, question):
        key = question.model_dump_json()
        if key not in self.answers:
            self.answers[key] = answer(question)
        return self.answers[key]


def _pin_of(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    (pin,) = required["nodeSelectorTerms"][0]["matchFields"][-1]["values"]
    return pin


class Miniature:
    def __init__(self, *nodes, **settings):
        """Each node is (type, GPUs)."""
        self.now, self.objects, self.writes = 2e9, {}, 0
        self.settings = Settings(runtime_image="runtime", **{"min_run_seconds": 60} | settings)
        self.steps, self.models, self.stage_seconds = Counter(), {}, {}
        self.after_write, self.before_create = lambda: None, lambda item: None
        self.survives_errors = False
        """As the operator's loops do. Otherwise an exception fails the test."""
        self.slow_nodes = set()
        """Pods never start on these."""
        self._versions, self._writes_left, self._loop = count(1), None, asyncio.new_event_loop()
        self._store = None
        self.restart()
        for index, (kind, gpus) in enumerate(nodes):
            self.put(node(f"n{index}", gpus, labels={f"{GPU}.product": PRODUCTS[kind]}))

    def close(self):
        self._drop_tasks()
        self._loop.close()

    # What the test does.

    def queue(self, name, **spec):
        spec = {"namespaces": [name]} | spec
        self.put(
            {"apiVersion": API_VERSION, "kind": "AutoParallelQueue", "metadata": {"name": name}, "spec": spec}
        )

    def priority(self, name, value, **fields):
        kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        self.put({**kind, "metadata": {"name": name}, "value": value, **fields})

    def quota(self, namespace, hard, **spec):
        metadata = {"namespace": namespace, "name": "quota"}
        self.put(
            {
                "apiVersion": "v1",
                "kind": "ResourceQuota",
                "metadata": metadata,
                "spec": {"hard": hard, **spec},
            }
        )

    def submit(self, name, fewest, most=None, seconds=1e5, priority=None, model=MODEL, settle=True, **spec):
        """`name` is namespace/name. `seconds` is about its time on one A100."""
        namespace, name = name.split("/")
        usual = {
            "devices": {"min": fewest, "max": most or fewest},
            "training": {"steps": int(seconds / ONE_GPU_STEP_SECONDS), "globalBatchSize": 96},
            "output": {"claimName": "runs"},
            "parallelism": {"placer": "dp"},
            "template": {"spec": {"priorityClassName": priority}} if priority else {},
        }
        job = manifest(name, **usual | spec)
        job["metadata"] |= {"namespace": namespace, "generation": 1}
        self.models[namespace, name] = model.pack()
        self.put(job)
        if settle:
            self.settle()

    def job(self, name):
        return Job(self.objects[JOBS, tuple(name.split("/"))], self.settings.job_defaults)

    def jobs(self):
        return [Job(item) for (kind, _), item in self.objects.items() if kind == JOBS]

    def sizes(self):
        """Of the running jobs."""
        return {job.name: job.status.plan.devices for job in self.jobs() if job.status.phase == "Running"}

    def reason(self, name):
        return self.job(name).status.condition("Admitted").reason

    def pods(self):
        """The stage pods that hold GPUs or will, as (pod, node, GPUs)."""
        for (kind, _), pod in list(self.objects.items()):
            live = kind == PODS and pod["status"]["phase"] not in ("Succeeded", "Failed")
            if live and STAGE_LABEL in pod["metadata"]["labels"]:
                yield pod, _pin_of(pod), int(pod["spec"]["containers"][0]["resources"]["limits"][GPU])

    def aggregators(self):
        """The pods that hold a slot or will, as (pod, node)."""
        for (kind, _), pod in list(self.objects.items()):
            live = kind == PODS and pod["status"]["phase"] not in ("Succeeded", "Failed")
            if live and AGGREGATOR_LABEL in pod["metadata"]["labels"]:
                yield pod, _pin_of(pod)

    def pods_of(self, name):
        return [pod for pod, _, _ in self.pods() if self.job(name).owns(pod)]

    def delete(self, name):
        job = self.job(name)
        self.remove(job.raw)
        for item in [item for item in self.objects.values() if job.owns(item)]:
            self.terminate(item)
        self.settle()

    def set_ready(self, name, ready):
        item = self.objects[NODES, ("", name)]
        state = {"type": "Ready", "status": str(ready), "lastTransitionTime": self._time()}
        self.put(item | {"status": item["status"] | {"conditions": [state]}})
        self.settle()

    def kill_after(self, writes):
        self._writes_left = writes

    def restart(self):
        self._drop_tasks()
        self._cache, self._dirty, self._timers, self._writes_left = Cache(), {}, {}, None
        clock, settings = lambda: self.now, self.settings
        self.admission = Admission(self, self._cache, [InProcess(60)], self.add, settings, clock)
        self._reconciler = Reconciler(self, self._cache, self, self.admission, settings, clock)
        self.collectors = self._reconciler.collectors.all
        self._store = self.admission.store
        for item in self.objects.values():
            self._cache.put(copy.deepcopy(item))

    def advance(self, seconds, ticks=1):
        for _ in range(ticks):
            self.now += seconds / ticks
            for job in self.jobs():
                if job.status.phase == "Running":
                    self._train(job, seconds / ticks)
            for pod, name, *_ in (*self.pods(), *self.aggregators()):
                if pod["metadata"].get("stopsAt", self.now + 1) <= self.now and self._is_up(name):
                    self.remove(pod)
            self._dirty |= {
                key: None for key, time in self._timers.items() if time and time.timestamp() <= self.now
            }
            self.settle()

    def settle(self):
        while True:
            try:
                return self._loop.run_until_complete(self._operate())
            except Killed:
                self.restart()

    # The cluster.

    def put(self, item):
        metadata = {"uid": f"{next(self._versions):06}", "creationTimestamp": self._time()} | item["metadata"]
        item = item | {"metadata": metadata | {"resourceVersion": str(next(self._versions))}}
        self.objects[Kind.of(item), key_of(item)] = item
        self._cache.put(item)
        return item

    def remove(self, item):
        del self.objects[Kind.of(item), key_of(item)]
        if store := self._cache.stores.get(Kind.of(item)):
            store.drop(item)

    def terminate(self, item, grace=None):
        if item["kind"] != "Pod" or item["status"]["phase"] != "Running" or grace == 0:
            self.remove(item)
            return {}
        stopping = {"deletionTimestamp": self._time(grace or 300), "deletionGracePeriodSeconds": grace or 300}
        return self.put(
            item | {"metadata": {"stopsAt": self.now + STOP_SECONDS} | item["metadata"] | stopping}
        )

    def _time(self, later=0):
        return datetime.fromtimestamp(int(self.now + later), UTC).isoformat()

    def _is_up(self, name):
        return self.objects[NODES, ("", name)]["status"]["conditions"][0]["status"] == "True"

    def _report(self, job, **data):
        report = self.objects[CONFIG_MAPS, (job.namespace, job.report_name)]
        if (changed := report | {"data": report.get("data", {}) | data}) != report:
            self.put(changed)

    def _train(self, job, seconds):
        step_seconds, stages = job.status.plan.step_seconds, []
        if job.name in self.stage_seconds:
            text = self.objects[CONFIG_MAPS, (job.namespace, job.status.plan.config_map)]["data"][
                "assignment.json"
            ]
            stages = self.stage_seconds[job.name](Assignment.from_json(text).plan)
            step_seconds = max(stages)
        self.steps[job.uid] = min(self.steps[job.uid] + int(seconds / step_seconds), job.spec.training.steps)
        progress = {"attempt": job.status.attempt, "step": self.steps[job.uid], "stageSeconds": stages}
        self._report(
            job, progress=json.dumps({"version": 1, "loss": 1, "stepSeconds": step_seconds, **progress})
        )
        if self.steps[job.uid] == job.spec.training.steps:
            for pod in self.pods_of("/".join(job.key)):
                self.put(pod | {"status": exited(0)})

    def _run_pods(self):
        running = {"phase": "Running", "containerStatuses": [trainer_status({"running": {}})]}
        for pod, name, *_ in (*self.pods(), *self.aggregators()):
            if pod["status"]["phase"] == "Pending" and self._is_up(name) and name not in self.slow_nodes:
                self.put(pod | {"spec": pod["spec"] | {"nodeName": name}, "status": running})
        for (kind, key), pod in list(self.objects.items()):
            if kind == PODS and pod["metadata"]["labels"].get(ROLE_LABEL) == "trace":
                job = self.job(f"{key[0]}/{pod['metadata']['labels'][JOB_LABEL]}")
                self._report(job, graph=self.models[job.key])

    # The operator, and its client and work queue.

    async def _operate(self):
        for _ in range(100):
            while self._dirty:
                del self._dirty[key := next(iter(self._dirty))]
                try:
                    self._timers[key] = await self._reconciler.reconcile(key)
                except Exception as error:
                    if not self.survives_errors:
                        raise
                    await self._reconciler.handle_error(key, error)
            with suppress(Exception if self.survives_errors else ()):
                self.admission.run_cycle()
            if self._store.tasks:
                await asyncio.gather(*self._store.tasks)
            elif not self._dirty:
                self._run_pods()
            if not (self._dirty or self._store.changed.is_set()):
                return
        raise AssertionError("the operator does not come to rest")

    def _drop_tasks(self):
        if self._store and (tasks := list(self._store.tasks)):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))

    def add(self, key):
        self._dirty[key] = None

    async def get(self, kind, key):
        if kind == CLAIMS:
            return {"metadata": {}, "spec": {"accessModes": ["ReadWriteMany"]}}
        return self.objects.get((kind, key))

    async def pages(self, kind, selector, namespace):
        yield {"items": []}

    async def patch(self, kind, key, patch):
        self._count_write()
        if (item := self.objects.get((kind, key))) is None:
            raise ApiError(404, "not found")
        change = {"finalizers": []} if kind == PODS else {"annotations": patch["metadata"]["annotations"]}
        return self.put(item | {"metadata": item["metadata"] | change})

    async def create(self, item, dry_run=False):
        if dry_run:
            return item
        self._count_write()
        if item["kind"] == "Event":
            return item
        self.before_create(item)
        if (Kind.of(item), key_of(item)) in self.objects:
            raise ApiError(409, "already exists")
        made = self.put(item | {"status": {"phase": "Pending"}} if item["kind"] == "Pod" else item)
        self.after_write()
        return made

    async def request(self, method, path, body):
        self._count_write()
        if method == "PUT":
            stored = self.objects[Kind.of(body), key_of(body)]
            return self.put(stored | ({"status": body["status"]} if path.endswith("/status") else body))
        for (kind, key), item in self.objects.items():
            if kind.path(*key) == path:
                return self.terminate(item, (body or {}).get("gracePeriodSeconds"))
        raise ApiError(404, "not found")

    def _count_write(self):
        self.writes += 1
        if self._writes_left is not None:
            if self._writes_left == 0:
                raise Killed
            self._writes_left -= 1
