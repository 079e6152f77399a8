"""When a running job is planned again, and when it is left alone."""

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.reports import OUT_OF_MEMORY
from autostage.operator.kube.client import CONFIG_MAPS
from autostage.operator.planning.process import PlanResponse
from tests.operator.fixtures import GIB, exited, graph
from tests.operator.miniature import InProcess

A2, A4, A8, H4 = ("A100", 2), ("A100", 4), ("A100", 8), ("H100", 4)


def test_only_a_job_with_enough_left_to_do_grows(miniature):
    world = miniature(A8, min_run_seconds=0)
    world.submit("a/blocker", 6)
    settle, world.settle = world.settle, lambda: None  # So that both start on one device.
    world.submit("a/nearly-done", 1, 4, seconds=150)
    world.submit("a/long", 1, 4)
    world.settle = settle
    settle()
    assert world.sizes() == {"blocker": 6, "nearly-done": 1, "long": 1}
    world.advance(40)  # From this the operator takes a restart to cost a minute.
    world.delete("a/blocker")
    world.advance(30, ticks=3)
    assert world.sizes() == {"nearly-done": 1, "long": 4}


def test_a_job_moves_to_faster_gpus(miniature):
    world = miniature(A4, H4)
    world.submit("a/first", 4)
    world.submit("a/second", 4)
    assert world.job("a/second").status.plan.devices_by_node == {"n0": 4}
    world.delete("a/first")
    world.advance(120, ticks=6)
    assert world.job("a/second").status.plan.devices_by_node == {"n1": 4}


def test_nothing_stops_for_devices_that_a_real_plan_cannot_use(miniature):
    """On an idle node four are fast. The free ones are on two nodes, with TCP between them."""
    world = miniature(A4, A4, min_run_seconds=0)
    heavy, pinned = graph(layer_bytes=GIB), {"parallelism": {"stages": 1, "placer": "dp"}}
    for name in ("left", "gone", "right"):
        world.submit(f"a/{name}", 2, output={"discard": True})
    world.submit("a/job", 1, 4, model=heavy, **pinned)
    assert world.sizes()["job"] == 2
    world.delete("a/gone")
    world.advance(300, ticks=10)
    assert world.job("a/job").status.attempt == 1


def test_a_settled_cluster_stays_still_across_restarts_of_the_operator(miniature):
    world = miniature(A4, A4, H4, min_run_seconds=0)
    for index, team in enumerate("abab"):
        world.queue(team, gpus={"guaranteed": 3})
        world.submit(f"{team}/job{index}", 1, 8, seconds=1e7)
    world.advance(400, ticks=20)
    attempts = [job.status.attempt for job in world.jobs()]
    assert len(world.sizes()) == 4
    for _ in range(3):
        writes = world.writes
        world.restart()
        world.settle()
        assert world.writes == writes
        world.advance(1000, ticks=5)
    assert [job.status.attempt for job in world.jobs()] == attempts


def test_a_lost_node_is_waited_for_and_then_planned_without(miniature):
    world = miniature(A2, A2)
    world.submit("a/job", 1, 4)
    world.advance(10)
    assert world.sizes() == {"job": 4}
    world.set_ready("n1", False)
    world.advance(50)
    assert world.job("a/job").status.attempt == 1
    world.advance(40, ticks=4)
    status = world.job("a/job").status
    assert (status.plan.devices_by_node, status.last_failure.reason, status.failures) == (
        {"n0": 2},
        "NodeLost",
        0,
    )
    assert [node for _, node, _ in world.pods()] == ["n0"]


def test_a_node_that_rejected_a_pod_is_avoided(miniature):
    world = miniature(A2, A4)
    world.submit("a/job", 2)
    (pod,) = world.pods_of("a/job")
    assert pod["spec"]["nodeName"] == "n0"
    world.put(
        pod | {"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no GPU"}}
    )
    world.advance(10, ticks=2)
    assert world.job("a/job").status.plan.devices_by_node == {"n1": 2}


def test_each_plan_after_running_out_of_memory_is_leaner_until_none_can_be(miniature):
    world, peaks = miniature(A4), []
    world.submit("a/job", 1, 4, model=graph(layer_bytes=GIB), backoffLimit=5, parallelism={"stages": 1})
    while not (status := world.job("a/job").status).finished:
        assert status.phase == "Running", status.message
        peaks.append(max(pod.peak_memory_bytes for pod in status.plan.pods))
        for pod in world.pods_of("a/job"):
            world.put(pod | {"status": exited(1, {"reason": OUT_OF_MEMORY, "message": "out of memory"})})
        world.advance(130, ticks=2)
    assert peaks[1] < peaks[0] / 1.19
    assert peaks == sorted(peaks, reverse=True) and len(peaks) == 6
    assert "out of memory" in status.condition("Failed").message


def slow_start(plan):
    """The first four of sixteen layers take five times as long as the others."""
    costs = [0] + [0.5] * 4 + [0.1] * 12
    return [sum(sum(costs[c.start : c.stop]) for c in plan.chunks if c.stage == s) for s in range(2)]


def test_measured_stage_times_move_the_cut(miniature):
    world = miniature(A2)
    world.stage_seconds["job"] = slow_start
    world.submit("a/job", 2, model=graph(16), parallelism={"stages": 2, "schedule": "1f1b", "placer": "dp"})
    world.advance(30)
    before = world.job("a/job").status.progress.step_seconds
    world.advance(6000, ticks=60)
    status = world.job("a/job").status
    assert status.progress.step_seconds < 0.85 * before
    assert 1 <= status.scheduling.resizes <= 2


def test_a_new_cut_that_did_not_help_is_the_last(miniature):
    world = miniature(A2)
    world.stage_seconds["job"] = lambda plan: [3.0, 1.0]
    world.submit("a/job", 2, model=graph(16), parallelism={"stages": 2, "placer": "dp"})
    world.advance(6000, ticks=60)
    assert world.job("a/job").status.scheduling.resizes == 1


def test_a_planner_that_fails_while_a_job_runs_does_not_fail_it_later(miniature, monkeypatch):
    async def dying(planner, question):
        return PlanResponse(reason="PlannerFailed", message="it died", final=True)

    world = miniature(A4)
    world.submit("a/job", 4)
    with monkeypatch.context() as patch:
        patch.setattr(InProcess, "ask", dying)
        world.restart()
        world.settle()
    world.terminate(world.pods_of("a/job")[0])
    world.advance(40, ticks=4)
    assert (world.sizes(), world.job("a/job").status.attempt) == ({"job": 4}, 2)


def test_a_graph_from_before_an_upgrade_is_traced_again_before_the_next_attempt(miniature):
    world = miniature(A4, A4, min_run_seconds=0)
    world.submit("a/other", 4)
    world.submit("a/job", 4, 8)
    del world.job("a/job").raw["status"]["applied"]  # as the first release left it
    retraced = graph().model_copy(update={"fingerprint": "of the new release"})
    world.models["a", "job"] = retraced.pack()
    world.restart()
    world.advance(60)
    assert (world.job("a/job").status.attempt, world.sizes()["job"]) == (1, 4)

    world.delete("a/other")
    world.advance(300, ticks=10)
    job = world.job("a/job")
    assignment = world.objects[CONFIG_MAPS, ("a", job.status.plan.config_map)]["data"]["assignment.json"]
    assert Assignment.from_json(assignment).plan.fingerprint == retraced.fingerprint
    assert (world.sizes()["job"], job.status.failures) == (8, 0)
