"""Shares the planner processes between namespaces, and caches their responses."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from autostage.operator.core import metrics
from autostage.operator.planning.fair_semaphore import FairSemaphore
from autostage.operator.planning.process import PlannerProcess, PlanRequest, PlanResponse

_KEPT_BYTES = 4 * 2**20
"""The cache's size, counted as JSON. As objects the responses take about ten times that."""
_TRANSIENT_REASONS = ("PlanningTimeout", "PlannerFailed")


class StoredGraph(NamedTuple):
    """A graph that is read only once a planner is free, so that waiting requests take little memory."""

    digest: str
    read: Callable[[], Awaitable[str]]


class PlannerPool:
    """Sends each request to an idle planner process, unless an equal one was answered lately."""

    def __init__(self, planners: Sequence[PlannerProcess]) -> None:
        self._idle, self._semaphore = list(reversed(planners)), FairSemaphore(len(planners))
        self._responses: dict[bytes, tuple[PlanResponse, int]] = {}
        self._size_bytes = 0

    async def ask(self, namespace: str, graph: StoredGraph, request: PlanRequest) -> PlanResponse:
        """The response may be shared with other jobs, and must not be changed."""
        key = hashlib.sha256((graph.digest + request.model_dump_json()).encode()).digest()
        if key not in self._responses:
            await self._semaphore.acquire(namespace, urgent=not request.hurried)
            if key not in self._responses:
                # Shielded, since a process whose response was left unread would give it to the next request.
                return await asyncio.shield(self._plan(namespace, graph, request, key))
            self._semaphore.release(namespace)
        self._responses[key] = self._responses.pop(key)
        return self._responses[key][0]

    async def _plan(
        self, namespace: str, graph: StoredGraph, request: PlanRequest, key: bytes
    ) -> PlanResponse:
        planner = self._idle.pop()
        try:
            request = request.model_copy(update={"packed_graph": await graph.read()})
            with metrics.PLANNING_SECONDS.time():
                response = await planner.ask(request)
            if response.reason not in _TRANSIENT_REASONS and key not in self._responses:
                self._keep(key, response)
            return response
        finally:
            self._idle.append(planner)
            self._semaphore.release(namespace)

    def _keep(self, key: bytes, response: PlanResponse) -> None:
        self._responses[key] = response, len(response.model_dump_json())
        self._size_bytes += self._responses[key][1]
        while self._size_bytes > _KEPT_BYTES:
            self._size_bytes -= self._responses.pop(next(iter(self._responses)))[1]
