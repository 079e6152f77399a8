"""Shares the planner processes between namespaces, and remembers their answers."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from autostage.operator.core import metrics
from autostage.operator.planning.fair_semaphore import Turns
from autostage.operator.planning.process import Answer, Planner, Question

_KEPT_BYTES = 4 * 2**20
"""Of the answers as JSON. As objects they take about ten times that."""
_PASSING = ("PlanningTimeout", "PlannerFailed")


class StoredGraph(NamedTuple):
    """It is read only when a planner is free, so that questions in line take little memory."""

    digest: str
    read: Callable[[], Awaitable[str]]


class Pool:
    def __init__(self, planners: Sequence[Planner]) -> None:
        self._idle, self._turns = list(reversed(planners)), Turns(len(planners))
        self._answers: dict[bytes, tuple[Answer, int]] = {}
        self._size_bytes = 0

    async def ask(self, namespace: str, graph: StoredGraph, question: Question) -> Answer:
        """The answer may be another job's too, and must not be changed."""
        key = hashlib.sha256((graph.digest + question.model_dump_json()).encode()).digest()
        if key not in self._answers:
            await self._turns.take(namespace, urgent=not question.hurried)
            if key not in self._answers:
                # A process whose answer was left unread would give it to the next question.
                return await asyncio.shield(self._answer(namespace, graph, question, key))
            self._turns.give_back(namespace)
        self._answers[key] = self._answers.pop(key)
        return self._answers[key][0]

    async def _answer(self, namespace: str, graph: StoredGraph, question: Question, key: bytes) -> Answer:
        planner = self._idle.pop()
        try:
            question = question.model_copy(update={"packed_graph": await graph.read()})
            with metrics.PLANNING_SECONDS.time():
                answer = await planner.ask(question)
            if answer.reason not in _PASSING and key not in self._answers:
                self._keep(key, answer)
            return answer
        finally:
            self._idle.append(planner)
            self._turns.give_back(namespace)

    def _keep(self, key: bytes, answer: Answer) -> None:
        self._answers[key] = answer, len(answer.model_dump_json())
        self._size_bytes += self._answers[key][1]
        while self._size_bytes > _KEPT_BYTES:
            self._size_bytes -= self._answers.pop(next(iter(self._answers)))[1]
