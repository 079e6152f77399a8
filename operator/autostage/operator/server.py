"""Serves /metrics, /healthz and /readyz."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from autostage.api.status import PHASES
from autostage.operator import metrics
from autostage.operator.cluster.cache import Cache
from autostage.operator.objects import dig
from autostage.operator.settings import Settings
from autostage.operator.work_queue import WorkQueue

STUCK_SECONDS = 600
"""Far longer than the API calls of the largest gang take."""


@asynccontextmanager
async def serving(
    settings: Settings, cache: Cache, queue: WorkQueue, is_ready: Callable[[], bool]
) -> AsyncIterator[None]:
    """On the reconcilers' own event loop, so that no answer comes while that is blocked."""

    async def show_metrics(_: web.Request) -> web.Response:
        counts = Counter(dig(job, "status", "phase") or "Pending" for job in cache.jobs.all())
        for phase in PHASES:
            metrics.JOBS.labels(phase).set(counts[phase])
        metrics.QUEUE_DEPTH.set(len(queue))
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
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


def _answer(well: bool, complaint: str) -> web.Response:
    return web.Response(text="ok\n") if well else web.Response(status=503, text=f"{complaint}\n")
