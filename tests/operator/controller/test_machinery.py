"""The cache, the work queue, admission and the liveness probe, without an API server."""

import asyncio
import socket

import aiohttp
import pytest

from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.operator.admission.loop import Admission, WorkloadRequest
from autostage.operator.controller import server
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.core.objects import Key
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.planning.process import PlannerProcess, PlanRequest, PlanResponse
from autostage.operator.planning.worker import answer
from tests.operator.fixtures import GIB, GPU, Object, graph, job_of, node, record

KEY = ("team", "pod")


def pod(uid: str, version: int, gpus: int = 0) -> Object:
    return {
        "metadata": {"namespace": "team", "name": "pod", "uid": uid, "resourceVersion": str(version)},
        "spec": {"nodeName": "a", "containers": [{"resources": {"limits": {GPU: gpus}}}]},
    }


def test_late_news_does_not_undo_newer_news() -> None:
    pods = Cache().pods
    pods.put(pod("old", 9))
    pods.put(pod("new", 10))
    pods.put(pod("old", 9))
    pods.drop(pod("old", 9))
    assert pods.get(KEY)["metadata"]["uid"] == "new"
    pods.drop(pod("new", 12))
    pods.put(pod("new", 11))
    assert pods.get(KEY) is None


def test_a_list_removes_only_what_it_could_have_seen() -> None:
    pods = Cache().pods
    pods.put(pod("one", 10))
    pods.keep_only(set(), 9)
    assert pods.get(KEY)
    pods.keep_only(set(), 10)
    assert pods.get(KEY) is None


def test_a_job_that_changes_while_it_is_looked_at_is_looked_at_again_afterwards() -> None:
    async def scenario() -> None:
        queue = WorkQueue()
        queue.add(KEY)
        await queue.get()
        queue.add(KEY)
        queue.add(KEY)
        second = asyncio.create_task(queue.get())
        assert not (await asyncio.wait([second], timeout=0.05))[0]
        queue.done(KEY)
        assert (await second, len(queue)) == (KEY, 0)
        queue.retry(KEY)
        assert await asyncio.wait_for(queue.get(), 5) == KEY

    asyncio.run(scenario())


class Accepting:
    """An API server that takes every pod as it is."""

    async def create(self, item, dry_run):
        return item


def admission_on(cache: Cache, planner: PlannerProcess, notify) -> Admission:
    return Admission(Accepting(), cache, [planner], notify, Settings(runtime_image="runtime"))


async def verdicts(cache: Cache, planner: PlannerProcess, count: int) -> list[Grant | Obstacle | None]:
    decided: asyncio.Queue[Key] = asyncio.Queue()
    admission = admission_on(cache, planner, decided.put_nowait)
    jobs = [job_of(f"job{index}", devices={"min": 2}) for index in range(count)]
    for job in jobs:
        admission.request(WorkloadRequest(job, 1, cache.graphs.keep(graph().pack()), []))
    loop = asyncio.create_task(admission.run())
    try:
        for _ in jobs:
            await asyncio.wait_for(decided.get(), 60)
    finally:
        loop.cancel()
        await planner.stop()
    return [admission.verdict(job) for job in jobs]


def test_a_grant_holds_its_devices_before_any_pod_exists() -> None:
    cache = Cache()
    cache.put(node("a", gpus=5))
    assert list(map(type, asyncio.run(verdicts(cache, PlannerProcess(60), 3)))) == [Grant, Grant, Obstacle]


def test_a_new_record_wakes_a_waiting_job() -> None:
    cache = Cache()

    def publish(version: int, gib: int) -> None:
        changed = node("a", gpus=1)
        annotations = {GPUS_ANNOTATION: record(1, memory_bytes=gib * GIB)}
        changed["metadata"] |= {"resourceVersion": str(version), "annotations": annotations}
        cache.put(changed)

    class InProcess(PlannerProcess):
        async def ask(self, question: PlanRequest) -> PlanResponse:
            return answer(question)

    async def scenario() -> None:
        decided: asyncio.Queue[Key] = asyncio.Queue()
        admission, job = admission_on(cache, InProcess(60), decided.put_nowait), job_of()
        admission.request(WorkloadRequest(job, 1, cache.graphs.keep(graph(layer_bytes=GIB).pack()), []))
        loop = asyncio.create_task(admission.run())
        for version, gib, kind in ((1, 4, Obstacle), (2, 80, Grant)):
            publish(version, gib)
            await asyncio.wait_for(decided.get(), 60)
            assert isinstance(admission.verdict(job), kind)
        loop.cancel()

    asyncio.run(scenario())


def test_devices_that_are_taken_during_the_search_are_not_granted() -> None:
    cache = Cache()
    cache.put(node("a", gpus=2))

    class Overtaken(PlannerProcess):
        async def ask(self, question: PlanRequest) -> PlanResponse:
            cache.pods.put(pod("rival", 2, gpus=1))
            return await super().ask(question)

    (verdict,) = asyncio.run(verdicts(cache, Overtaken(60), 1))
    assert isinstance(verdict, Obstacle)
    assert verdict.reason == "InsufficientDevices"


def test_namespaces_take_turns_in_the_work_queue() -> None:
    async def order() -> list[str]:
        queue = WorkQueue()
        for key in [("flood", str(index)) for index in range(50)] + [("other", "job")]:
            queue.add(key)
        return [(await queue.get())[0] for _ in range(3)]

    assert asyncio.run(order()) == ["flood", "other", "flood"]


def test_liveness_fails_while_reconciling_is_stuck(monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = Settings(runtime_image="runtime", port=probe.getsockname()[1])
    monkeypatch.setattr(server, "STUCK_SECONDS", 1e-9)

    async def statuses() -> list[int]:
        queue, url = WorkQueue(), f"http://127.0.0.1:{settings.port}/healthz"
        async with server.serving(settings, Cache(), queue, lambda: True), aiohttp.ClientSession() as session:
            queue.add(KEY)
            idle = await session.get(url)
            await queue.get()
            return [idle.status, (await session.get(url)).status]

    assert asyncio.run(statuses()) == [200, 503]
