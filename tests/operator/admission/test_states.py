"""The states of a workload: its transitions one by one, and those that a job's life goes through."""

from itertools import groupby, product

import pytest

from autostage.operator.admission.checks import granting
from autostage.operator.admission.workloads.states import Assumed, Pending, Rejected, Running, Stopping
from autostage.operator.admission.workloads.store import WorkloadStore
from autostage.operator.admission.workloads.workload import Workload, WorkloadRequest
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle
from tests.operator.fixtures import job_of

GRANT, EVICTION = Grant(1, None, []), Interruption("evict", "")
FINAL, FULL, RESERVED = Obstacle("Invalid", "", final=True), Obstacle("Full", ""), Obstacle("Reserved", "")
STATES = [Pending(), Rejected(FINAL), Assumed(GRANT), Running(), Stopping(EVICTION)]
TRANSITIONS = {
    "assume": ([GRANT], {Pending}, Assumed),
    "reject": ([FINAL], {Pending, Rejected}, Rejected),
    "interrupt": ([EVICTION, None], {Running}, Stopping),
}


class Bench:
    def __init__(self, state, ready=True):
        self.now, self.notified = 0, []
        self.store = WorkloadStore(self.notified.append, lambda: self.now)
        self.workload = Workload(WorkloadRequest(job_of(), 1, "graph", [], ready), state)


@pytest.mark.parametrize(("name", "state"), list(product(TRANSITIONS, STATES)))
def test_a_transition_is_made_only_from_its_own_states(name, state):
    bench, (arguments, sources, target) = Bench(state), TRANSITIONS[name]
    if type(state) in sources:
        getattr(bench.store, name)(bench.workload, *arguments)
        assert bench.workload.state == target(arguments[0]) and len(bench.notified) == 1
    else:
        with pytest.raises(RuntimeError, match=f"from {type(state).__name__} to {target.__name__}"):
            getattr(bench.store, name)(bench.workload, *arguments)
        assert bench.workload.state is state and not bench.notified


@pytest.mark.parametrize("state", STATES)
def test_a_reset_keeps_nothing_of_the_state_before(state):
    bench = Bench(state)
    bench.store.record_error(bench.workload, ValueError())
    bench.store.reset(bench.workload)
    assert vars(bench.workload.state) == vars(Pending()) and bench.workload.error is None


@pytest.mark.parametrize(("state", "ready"), [(Pending(), False), *((state, True) for state in STATES[1:])])
def test_only_a_workload_that_could_start_is_told_to_wait(state, ready):
    bench, verdict = Bench(state, ready), state.verdict
    bench.store.keep_waiting(bench.workload, FULL)
    assert bench.workload.state.verdict == verdict and not bench.notified


def test_a_new_reason_for_waiting_is_shown_once_it_has_lasted_and_a_final_one_at_once():
    bench, shown = Bench(Pending()), []
    for bench.now, obstacle in enumerate([FULL, RESERVED, FULL, RESERVED, RESERVED, RESERVED, FINAL]):
        bench.store.keep_waiting(bench.workload, obstacle)
        shown.append(bench.workload.state.verdict)
    assert shown == [FULL] * 5 + [RESERVED, FINAL] and len(bench.notified) == 3
    assert isinstance(bench.workload.state, Rejected)


def test_a_job_that_grows_goes_round_the_states(miniature):
    world, seen = miniature(("A100", 4)), []
    world.submit("a/other", 2)
    workloads = world.admission.store.workloads.values()
    world.admission.after_cycle = lambda: seen.extend(type(w.state) for w in workloads if w.job.name == "job")
    world.submit("a/job", 2, 4)
    world.delete("a/other")
    world.advance(200, ticks=10)
    assert world.sizes() == {"job": 4}
    start = [Pending, Assumed, Running]
    assert [state for state, _ in groupby(seen)] == [*start, Stopping, *start]


def test_the_pods_of_the_dry_run_are_the_ones_that_are_created(miniature, monkeypatch):
    built, build = [], granting.stage_pods
    monkeypatch.setattr(granting, "stage_pods", lambda *arguments: built.append(1) or build(*arguments))
    world = miniature(("A100", 4))
    world.submit("a/job", 2)
    assert world.sizes() == {"job": 2} and len(built) == 1


def test_pods_are_built_again_for_a_queue_that_came_after_the_dry_run(miniature):
    world = miniature(("A100", 4))
    create = world.create

    async def add_queue_at_the_dry_run(item, dry_run=False):
        if dry_run and "stage0" in item["metadata"]["name"]:
            world.queue("a")
        return await create(item, dry_run)

    world.create = add_queue_at_the_dry_run
    world.submit("a/job", 2)
    assert {pod["metadata"]["labels"].get(granting.QUEUE_LABEL) for pod in world.pods_of("a/job")} == {"a"}
