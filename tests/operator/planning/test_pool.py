"""Namespaces share the planner processes fairly."""

import asyncio

from autostage.operator.nodes.inventory import topology_for
from autostage.operator.planning.pool import PlannerPool, StoredGraph
from autostage.operator.planning.process import PlannerProcess, PlanRequest, PlanResponse
from tests.operator.fixtures import spec_of


def test_one_namespaces_slow_graphs_leave_a_planner_for_the_others() -> None:
    class Slow(PlannerProcess):
        async def ask(self, question: PlanRequest) -> PlanResponse:
            await asyncio.sleep(600 * question.packed_graph.startswith("slow"))
            return PlanResponse(reason=question.packed_graph)

    async def scenario() -> str:
        pool, topology = PlannerPool([Slow(60), Slow(60)]), topology_for(spec_of(), [], [])

        def ask(namespace: str, text: str) -> asyncio.Task[PlanResponse]:
            stored = StoredGraph(text, lambda: asyncio.sleep(0, text))
            return asyncio.create_task(
                pool.ask(namespace, stored, PlanRequest(topology=topology, spec=spec_of()))
            )

        flood = [ask("flood", f"slow{index}") for index in range(20)]
        quick = await asyncio.wait_for(ask("other", "quick"), 30)
        assert not any(task.done() for task in flood)
        return quick.reason

    assert asyncio.run(scenario()) == "quick"
