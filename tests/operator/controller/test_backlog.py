"""Under a backlog the operator writes less, and loses nothing by it."""

import asyncio

import pytest

from autostage.operator.controller import reconciler
from autostage.operator.controller.deferred_status import MAX_DELAY
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.core.job import ROLE_LABEL
from autostage.operator.kube.client import PODS

A4 = ("A100", 4)


def watched(world, backlog=True):
    """Returns the phases that are written from now on, and the pods that are made, by their role."""
    phases, roles, request = [], [], world.request

    async def recording(method, path, body):
        answer = await request(method, path, body)
        if path.endswith("/status"):
            phases.append(body["status"]["phase"])
        return answer

    def note(item):
        if item["kind"] == "Pod":
            roles.append(item["metadata"]["labels"][ROLE_LABEL])

    world.request, world.before_create = recording, note
    world.admission.is_backlogged = lambda: backlog
    return phases, roles


def trace_pods(world):
    pods = (item for (kind, _), item in world.objects.items() if kind == PODS)
    return [pod for pod in pods if pod["metadata"]["labels"][ROLE_LABEL] == "trace"]


@pytest.mark.parametrize(
    ("backlog", "written"),
    [(False, ["Tracing", "Tracing", "Starting", "Running"]), (True, ["Tracing", "Starting"])],
)
def test_the_image_is_written_with_the_admission(miniature, backlog, written):
    world = miniature(A4)
    phases, _ = watched(world, backlog)
    world.submit("a/job", 1)
    assert phases == written
    assert world.job("a/job").status.applied.image == "runtime" and not trace_pods(world)


@pytest.mark.parametrize("lasts", [True, False])
def test_running_is_written_in_time_and_says_since_when(miniature, lasts):
    world = miniature(A4)
    phases, _ = watched(world)
    world.submit("a/job", 1)
    began, world.admission.is_backlogged = world.now, lambda: lasts
    world.advance(10)
    assert phases[-1] == ("Starting" if lasts else "Running")
    world.advance(MAX_DELAY.total_seconds() - 10)
    assert phases[-1] == "Running" and world.job("a/job").since("Running").timestamp() == began


@pytest.mark.parametrize("writes", range(7, 22))
def test_a_crash_repeats_no_trace(miniature, writes):
    world = miniature(A4)
    _, roles = watched(world)
    world.kill_after(writes)
    world.submit("a/job", 1)
    world.advance(60, 6)
    assert roles.count("trace") == 1 and world.sizes() == {"job": 1}
    assert world.job("a/job").status.applied.image == "runtime"


def test_a_job_that_must_wait_says_so_at_once(miniature):
    world = miniature(A4)
    world.submit("a/first", 4)
    watched(world)
    world.submit("a/second", 4)
    status = world.job("a/second").status
    assert (status.phase, status.applied.image) == ("Waiting", "runtime") and not trace_pods(world)


def test_a_kept_trace_pod_holds_its_slot_and_goes_in_time(miniature):
    world = miniature(A4, max_traces_per_namespace=1)
    watched(world)
    world.admission.run_cycle = world.admission.store.changed.clear
    world.submit("a/first", 1)
    world.submit("a/second", 1)
    assert world.job("a/second").status.phase == "Pending" and len(trace_pods(world)) == 1
    world.advance(MAX_DELAY.total_seconds())
    assert world.job("a/first").status.applied.image == "runtime"
    assert [world.job("a/second").owns(pod) for pod in trace_pods(world)] == [True]


@pytest.mark.parametrize("cause", ["quota", "claim", "cores"])
def test_a_trace_pod_that_is_in_the_way_goes_first(miniature, cause):
    world = miniature(A4)
    phases, _ = watched(world)
    get = world.get

    async def with_narrow_claims(kind, key):
        if kind.name == "PersistentVolumeClaim":
            return {"metadata": {}, "spec": {"accessModes": ["ReadWriteOnce"]}}
        return await get(kind, key)

    if cause == "quota":
        world.quota("a", {"pods": "1"})
    if cause == "claim":
        world.get = with_narrow_claims
    world.admission.run_cycle = world.admission.store.changed.clear
    world.submit("a/job", 1, **{"devices": {"type": "cpu", "min": 1}} if cause == "cores" else {})
    assert phases == ["Tracing", "Tracing"] and not trace_pods(world)


def test_jobs_under_way_go_first_but_starve_no_new_one() -> None:
    async def order() -> list[str]:
        queue = WorkQueue(is_new=lambda key: key[1] == "new")
        for name in ("new", *map(str, range(50))):
            queue.add(("team", name))
        return [(await queue.get())[1] for _ in range(51)]

    assert asyncio.run(order()).index("new") == 32


def pause_admission(world):
    world.admission.run_cycle = world.admission.store.changed.clear


def edit(world, name, **spec):
    raw = world.job(name).raw
    world.put(raw | {"metadata": raw["metadata"] | {"generation": 2}, "spec": raw["spec"] | spec})
    world.settle()


@pytest.mark.parametrize("admitted", [False, True])
def test_an_error_is_written_together_with_the_deferred_status(miniature, monkeypatch, admitted):
    world = miniature(A4)
    watched(world)
    if not admitted:
        pause_admission(world)
    world.submit("a/job", 1)
    world.survives_errors = True
    monkeypatch.setattr(reconciler, "decide", lambda _: 1 / 0)
    world.add(("a", "job"))
    world.settle()
    status = world.job("a/job").status
    assert "ZeroDivisionError" in status.message
    assert (status.phase, status.applied.image) == ("Running" if admitted else "Waiting", "runtime")


def test_a_spec_that_turns_invalid_meanwhile_fails_the_job(miniature):
    world = miniature(A4)
    watched(world)
    world.submit("a/job", 1)
    edit(world, "a/job", params={"text": "x" * 200_000})
    assert "the limit is 128 KiB" in world.job("a/job").status.condition("Failed").message


def test_a_trace_pod_with_a_sidecar_is_not_kept(miniature):
    world = miniature(A4)
    watched(world)
    pause_admission(world)
    world.submit("a/job", 1, template={"spec": {"containers": [{"name": "proxy", "image": "proxy"}]}})
    assert world.job("a/job").status.applied.image == "runtime" and not trace_pods(world)


def test_a_suspended_job_keeps_its_image_and_frees_its_slot(miniature):
    world = miniature(A4, max_traces_per_namespace=1)
    watched(world)
    pause_admission(world)
    world.submit("a/first", 1)
    world.submit("a/second", 1)
    edit(world, "a/first", suspend=True)
    status = world.job("a/first").status
    assert (status.phase, status.applied.image) == ("Suspended", "runtime")
    assert world.job("a/second").status.phase == "Tracing"


@pytest.mark.parametrize(
    ("loses_pod", "restarts", "traces"), [(True, False, 1), (False, True, 1), (True, True, 2)]
)
def test_only_losing_both_the_pod_and_the_operator_repeats_a_trace(miniature, loses_pod, restarts, traces):
    world = miniature(A4)
    _, roles = watched(world)
    pause_admission(world)
    world.submit("a/job", 1)
    del world.admission.run_cycle
    if loses_pod:
        world.remove(*trace_pods(world))
    if restarts:
        world.restart()
    world.advance(60, 6)
    assert roles.count("trace") == traces and world.sizes() == {"job": 1} and not trace_pods(world)


def test_the_next_leader_writes_running(miniature):
    world = miniature(A4)
    watched(world)
    world.submit("a/job", 1)
    world.restart()
    world.settle()
    status = world.job("a/job").status
    assert (status.phase, status.attempt) == ("Running", 1)


def test_a_job_applied_again_inherits_no_deferred_status(miniature):
    world = miniature(A4, max_traces_per_namespace=1)
    _, roles = watched(world)
    pause_admission(world)
    world.submit("a/job", 1)
    old = world.job("a/job")
    for item in [old.raw, *filter(old.owns, world.objects.values())]:
        world.remove(item)
    del world.admission.run_cycle
    world.submit("a/job", 1)
    world.advance(60, 6)
    assert roles.count("trace") == 2 and world.sizes() == {"job": 1}
