"""A planner process keeps to its time limit, and is replaced when it dies."""

import asyncio

import psutil

from autostage.operator.nodes.inventory import topology_for
from autostage.operator.planning.process import PlannerProcess, PlanRequest
from autostage.operator.planning.worker import answer
from tests.operator.fixtures import graph, node, spec_of


def test_the_planner_is_killed_at_its_time_limit_and_replaced_when_it_dies() -> None:
    topology = topology_for(spec_of(), [node("a", 1)], [])
    question = PlanRequest(packed_graph=graph().pack(), topology=topology, spec=spec_of())

    async def scenario() -> None:
        hasty, patient = PlannerProcess(0.001), PlannerProcess(60, memory_mib=512)
        try:
            process = await hasty.start()
            assert (await hasty.ask(question)).reason == "PlanningTimeout"
            assert not psutil.pid_exists(process.pid)
            (await patient.start()).kill()
            assert (await patient.ask(question)).plan
        finally:
            await hasty.stop()
            await patient.stop()

    asyncio.run(scenario())


def test_a_search_that_runs_out_of_time_still_answers_with_a_plan() -> None:
    spec = spec_of(devices={"min": 4})
    topology = topology_for(spec, [node("a", 2), node("b", 2)], [])
    question = PlanRequest(packed_graph=graph().pack(), topology=topology, spec=spec, search_seconds=0)
    assert any("time limit" in note for note in answer(question).plan.notes)
