"""Writes each AutoParallelQueue's status, as admission last computed it."""

import logging
from collections.abc import Mapping

from autostage.api.resources.queue import QueueStatus
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import FAILURES, QUEUES, Client

logger = logging.getLogger(__name__)


async def write_queue_statuses(client: Client, cache: Cache, statuses: Mapping[str, QueueStatus]) -> None:
    for name, status in statuses.items():
        if (queue := cache.queues.get(("", name))) is None:
            continue
        body = status.model_dump(mode="json") | {"observedGeneration": queue["metadata"]["generation"]}
        if queue.get("status") != body:
            try:
                cache.put(
                    await client.request("PUT", f"{QUEUES.path('', name)}/status", queue | {"status": body})
                )
            except FAILURES as error:
                logger.warning("Could not write the status of queue %s: %r", name, error)
