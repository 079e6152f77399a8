"""Tenants act while plans, dry runs and writes are under way, and admission's states stay consistent."""

import asyncio
import os
import random
from collections import Counter
from contextlib import closing, suppress

import pytest

from autostage.operator.core.objects import key_of
from autostage.operator.kube.client import ApiError, Kind
from autostage.operator.planning.process import PlanResponse
from tests.operator.miniature import InProcess, Miniature

NODES = [("A100", 4), ("A100", 2)]
NAMES = ["a/one", "a/two", "b/three", "b/four"]


class Racing(Miniature):
    """Every request and plan takes some turns of the event loop, and `settle` stops in the middle of them."""

    def __init__(self, seed):
        self.random, self.racing, self.reconciling, self.errors = random.Random(seed), True, {}, []
        super().__init__(*NODES, min_run_seconds=10)

    def restart(self):
        super().restart()
        self.admission.is_backlogged = lambda: self.racing and self.random.random() < 0.7
        self._store.record_error = lambda workload, error: self.errors.append(error)

    def calm_down(self):
        self.racing = False
        if tasks := list(self.reconciling.values()):
            self._loop.run_until_complete(asyncio.wait(tasks))
        self.settle()

    async def delay(self, most=3):
        for _ in range(self.random.randrange(most) if self.racing else 0):
            await asyncio.sleep(0)

    async def create(self, item, dry_run=False):
        await self.delay()
        (owner, *_) = item["metadata"].get("ownerReferences") or [None]
        if owner and owner["uid"] not in {job.uid for job in self.jobs()}:
            raise ApiError(404, "its job has gone")
        return await super().create(item, dry_run)

    async def request(self, method, path, body=None):
        await self.delay()
        if method == "PUT":
            stored = self.objects.get((Kind.of(body), key_of(body)))
            if not stored or stored["metadata"]["resourceVersion"] != body["metadata"]["resourceVersion"]:
                raise ApiError(409, "the object has been modified")
        return await super().request(method, path, body)

    async def _reconcile(self, key):
        try:
            self._timers[key] = await self._reconciler.reconcile(key)
        except ApiError:
            self.add(key)
        except Exception as error:
            self.errors.append(error)
        finally:
            del self.reconciling[key]

    async def _operate(self):
        if not self.racing:
            return await super()._operate()
        for _ in range(self.random.randrange(1, 40)):
            for key in [key for key in self._dirty if key not in self.reconciling]:
                if self.random.random() < 0.5:
                    del self._dirty[key]
                    self.reconciling[key] = asyncio.create_task(self._reconcile(key))
            await asyncio.sleep(0)
            if self._store.changed.is_set() or self.random.random() < 0.1:
                self.admission.run_cycle()
            if self.random.random() < 0.3:
                self._run_pods()

    def _drop_tasks(self):
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self.reconciling.clear()


def edit(world, job, **spec):
    metadata = job.raw["metadata"] | {"generation": job.raw["metadata"]["generation"] + 1}
    world.put(job.raw | {"metadata": metadata, "spec": job.raw["spec"] | spec})


def act(world):
    choose, name = world.random.choice, world.random.choice(NAMES)
    job = next((job for job in world.jobs() if "/".join(job.key) == name), None)
    action = choose(["suspend", "delete", "kill", "restart", *["wait"] * 12])
    if job is None:
        world.submit(name, *choose([(1, 4), (2, 6), (4, 4)]), priority=choose([None, "high"]))
    elif job.spec.suspend or action == "suspend":
        edit(world, job, suspend=not job.spec.suspend)
    elif action == "delete":
        world.delete(name)
    elif action == "kill" and (pods := world.pods_of(name)):
        world.terminate(pods[0])
    elif action == "restart":
        world.restart()
    world.advance(choose([0, 5, 15]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOSTAGE_EXAMPLES", 3))))
def test_no_race_breaks_a_transition_or_gives_a_gpu_twice(seed, monkeypatch):
    ask = InProcess.ask

    async def ask_slowly(planner, request):
        await world.delay(12)
        return await ask(planner, request)

    def check_nodes():
        used = Counter()
        for _, node, gpus in world.pods():
            used[node] += gpus
        if not used <= Counter(n0=4, n1=2):
            world.errors.append(used)

    monkeypatch.setattr(InProcess, "ask", ask_slowly)
    with closing(Racing(seed)) as world:
        world.priority("high", 10)
        world.after_write = check_nodes
        for _ in range(120):
            act(world)
            assert not world.errors
        world.calm_down()
        for job in world.jobs():
            world.delete("/".join(job.key))
        world.advance(60, 3)
        world.submit("c/all", 6)
        assert world.sizes() == {"all": 6} and not world.errors


@pytest.mark.parametrize("change", ["suspend", "apply again"])
def test_a_final_answer_that_comes_late_fails_no_later_wait(miniature, monkeypatch, change):
    world, ask, asked = miniature(*NODES), InProcess.ask, []

    async def refuse_the_first_plan_late(planner, request):
        if request.hurried or asked:
            return await ask(planner, request)
        asked.append(request)
        job = world.job("a/one")
        if change == "suspend":
            edit(world, job, suspend=True)
        else:
            for item in [job.raw, *filter(job.owns, world.objects.values())]:
                world.remove(item)
            world.submit("a/one", 2, settle=False)
        await world._reconciler.reconcile(job.key)
        return PlanResponse(reason="PlanningTimeout", final=True)

    monkeypatch.setattr(InProcess, "ask", refuse_the_first_plan_late)
    with suppress(asyncio.CancelledError):  # `settle` was waiting for the plan that is dropped.
        world.submit("a/one", 2)
    edit(world, world.job("a/one"), suspend=False)
    world.settle()
    assert asked and world.sizes() == {"one": 2}
