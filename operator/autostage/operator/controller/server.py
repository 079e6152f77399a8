"""Serves /metrics, /healthz and /readyz."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from autostage.operator.admission.loop import Admission
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.core import metrics
from autostage.operator.core.settings import Settings
from autostage.operator.kube.cache import Cache
from autostage.operator.monitoring.jobs import count_phases

STUCK_SECONDS = 600
"""A reconcile that lasts this long fails /healthz. The API calls of the largest gang take far less."""
STANDSTILL_SECONDS = 120
"""So does this long without a scheduling cycle. A cycle and the pause after it take far less."""


class AdmissionProbe:
    """The liveness check of admission. It passes until admission starts, which only the leader does."""

    def __init__(self) -> None:
        self._running: tuple[Admission, float] | None = None

    async def run(self, admission: Admission) -> NoReturn:
        self._running = admission, time.monotonic()
        await admission.run()

    def is_healthy(self) -> bool:
        if self._running is None:
            return True
        admission, began = self._running
        return min(admission.standstill_seconds, time.monotonic() - began) < STANDSTILL_SECONDS


@asynccontextmanager
async def serving(
    settings: Settings,
    cache: Cache,
    queue: WorkQueue,
    is_ready: Callable[[], bool],
    is_admitting: Callable[[], bool] = lambda: True,
) -> AsyncIterator[None]:
    """Serves on the reconcilers' own event loop, so that the probes fail while that loop is blocked."""

    async def show_metrics(_: web.Request) -> web.Response:
        count_phases(cache.jobs)
        metrics.QUEUE_DEPTH.set(len(queue))
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        if not is_admitting():
            return _answer(False, "admission stands still")
        return _answer(queue.longest_active_seconds < STUCK_SECONDS, "reconciling is stuck")

    async def ready(_: web.Request) -> web.Response:
        return _answer(is_ready(), "the cluster has not been read yet")

    app = web.Application()
    app.add_routes([web.get("/metrics", show_metrics), web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.pod_ip, settings.port).start()
        yield
    finally:
        await runner.cleanup()


def _answer(healthy: bool, problem: str) -> web.Response:
    return web.Response(text="ok\n") if healthy else web.Response(status=503, text=f"{problem}\n")
