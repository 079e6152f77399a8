"""The operator's entry point, `python -m autostage.operator`: wires the parts together and runs their loops.

If any loop dies, the process ends and Kubernetes restarts it.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from prometheus_client import REGISTRY

from autostage.api.errors import UserError
from autostage.operator.admission.loop import Admission
from autostage.operator.controller.reconciler import Reconciler
from autostage.operator.controller.server import AdmissionProbe, serving
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.core import metrics
from autostage.operator.core.objects import key_of
from autostage.operator.core.settings import Settings
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import Client, connect
from autostage.operator.kube.informers import Informers
from autostage.operator.kube.lease import Lease, LeaseLost
from autostage.operator.kube.queue_writer import write_queue_statuses
from autostage.operator.monitoring.leader import LeaderOnlyCollector
from autostage.operator.planning.process import PlannerProcess

logger = logging.getLogger("autostage.operator")

WORKERS = 16
_QUEUE_STATUS_SECONDS = 1


async def resync(cache: Cache, queue: WorkQueue, settings: Settings) -> NoReturn:
    while True:
        await asyncio.sleep(settings.resync_seconds)
        for job in cache.jobs.all():
            queue.add(key_of(job))


async def admit(reconciler: Reconciler, admission: Admission, probe: AdmissionProbe) -> NoReturn:
    """Starts admission once every job has been reconciled, so that it knows which jobs are ahead."""
    await reconciler.reconcile_all()
    await probe.run(admission)


async def report_on_queues(client: Client, cache: Cache, admission: Admission) -> NoReturn:
    while True:
        await asyncio.sleep(_QUEUE_STATUS_SECONDS)
        await write_queue_statuses(client, cache, admission.queue_statuses)


async def lead(
    client: Client,
    cache: Cache,
    queue: WorkQueue,
    informers: Informers,
    probe: AdmissionProbe,
    settings: Settings,
) -> NoReturn:
    """Runs everything that only the holder of the Lease may run."""
    planners = [
        PlannerProcess(settings.planning_timeout_seconds, settings.planner_memory_mib)
        for _ in range(settings.planners)
    ]
    admission = Admission(client, cache, planners, queue.add, settings)
    admission.is_backlogged = lambda: len(queue) > WORKERS
    reconciler = Reconciler(client, cache, queue, admission, settings)
    try:
        await planners[0].start()
        async with running(informers.run()):
            # Wait for the whole cache: the devices of a pod that is missing from it would look free.
            await informers.synced.wait()
            logger.info("Found %d jobs and %d nodes", len(cache.jobs.all()), len(cache.nodes.all()))
            REGISTRY.register(LeaderOnlyCollector(client.may_write, reconciler.collectors.all))
            async with running(
                resync(cache, queue, settings),
                report_on_queues(client, cache, admission),
                *(reconciler.run_worker() for _ in range(WORKERS)),
            ):
                await admit(reconciler, admission, probe)
    finally:
        for planner in planners:
            await planner.stop()


@asynccontextmanager
async def running(*loops: Coroutine[Any, Any, NoReturn]) -> AsyncIterator[None]:
    """Runs the loops for the length of the block. If one of them fails, the block is cancelled."""
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, loops))
        yield
        for task in tasks:
            task.cancel()


async def operate(settings: Settings) -> None:
    cache, probe, stopping = Cache(), AdmissionProbe(), asyncio.Event()
    queue = WorkQueue(is_new=lambda key: (job := cache.jobs.get(key)) is not None and not job.get("status"))
    # Process 1 of a container ignores SIGTERM unless it has a handler.
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    identity = settings.pod_name or f"{socket.gethostname()}-{os.getpid()}"
    async with connect() as client, connect() as own_client:
        lease = Lease(own_client, (settings.namespace, settings.lease_name), identity)
        client.may_write = lease.is_held
        metrics.LEADER.set_function(lease.is_held)
        informers = Informers(client, cache, settings)

        def is_ready() -> bool:
            return informers.synced.is_set() or lease.standing_by

        async def take_over() -> NoReturn:
            await lease.acquire()
            async with running(lead(client, cache, queue, informers, probe, settings)):
                await lease.keep()

        async with serving(settings, cache, queue, is_ready, probe.is_healthy):
            async with running(take_over()):
                await stopping.wait()
            await lease.release()


def main() -> None:
    try:
        settings = Settings.from_environment(os.environ)
    except UserError as error:
        sys.exit(f"The operator cannot start. Correct these values with `helm upgrade`:\n{error}")
    logging.basicConfig(level=settings.log_level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    gc.freeze()  # Modules and classes are never freed, so spare the collector from visiting them.
    try:
        asyncio.run(operate(settings))
    except* LeaseLost as lost:
        cause: BaseException = lost
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        sys.exit(f"The operator stops, because {cause}")


if __name__ == "__main__":
    main()
