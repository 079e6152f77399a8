"""Queues, fair shares, priorities and backfill, through the whole operator."""

import pytest

from autostage.api.resources.job import STAGE_LABEL
from autostage.operator.kube.client import PODS, ApiError
from tests.operator.fixtures import GPU, template
from tests.operator.miniature import PRODUCTS

A4, A8, H4 = ("A100", 4), ("A100", 8), ("H100", 4)
NOT_RESUMABLE = {"output": {"discard": True}}


def test_idle_quota_is_lent_taken_back_by_shrinking_and_lent_again(miniature):
    world = miniature(A8)
    for team in "ab":
        world.queue(team, gpus={"guaranteed": 4})
    world.submit("a/first", 1, 8)
    assert world.sizes() == {"first": 8}
    assert world.admission.queue_statuses["a"].gpus.model_dump() == {"used": 8, "borrowed": 4}

    world.submit("b/second", 4, seconds=1600)
    world.advance(50, ticks=5)
    assert world.sizes() == {"first": 8}, "the minimum run time has not passed"
    world.advance(50, ticks=5)
    assert world.sizes() == {"first": 4, "second": 4}
    world.advance(500, ticks=25)
    assert world.sizes() == {"first": 8}
    status = world.job("a/first").status
    assert (status.scheduling.resizes, status.scheduling.preemptions, status.restarts) == (2, 0, 0)


def test_a_guarantee_evicts_the_fewest_borrowers_and_only_if_shrinking_will_not_do(miniature):
    world = miniature(A8, min_run_seconds=0)
    world.queue("a")
    world.queue("b", gpus={"guaranteed": 8})
    for name, fewest, most in (("one", 1, 1), ("two", 1, 1), ("three", 3, 3), ("elastic", 1, 3)):
        world.submit(f"a/{name}", fewest, most)
    world.submit("b/small", 2)
    world.advance(30, ticks=3)
    assert world.sizes() == {"one": 1, "two": 1, "three": 3, "elastic": 1, "small": 2}
    world.submit("b/large", 3)
    world.advance(30, ticks=3)
    assert world.sizes() == {"one": 1, "two": 1, "elastic": 1, "small": 2, "large": 3}
    assert world.job("a/three").status.scheduling.preemptions == 1


def test_borrowers_share_by_weight(miniature):
    world = miniature(A8)
    world.queue("a", weight=3)
    world.queue("b")
    world.submit("a/heavy", 1, 8)
    world.submit("b/light", 1, 8)
    world.advance(300, ticks=15)
    assert world.sizes() == {"heavy": 6, "light": 2}


def test_limits_hold_overall_and_by_type(miniature):
    world = miniature(A4, H4)
    world.queue("a", gpus={"limit": 6}, gpuTypes=[{"product": "H100", "limit": 2}, {"product": "B200"}])
    for index in range(4):
        world.submit(f"a/job{index}", 2)
    status = world.admission.queue_statuses["a"]
    assert (status.gpus.used, status.gpu_types[0].used, status.waiting_jobs) == (6, 2, 1)
    assert world.reason("a/job3") == "QueueLimit"
    assert "B200" in status.warnings[0]


def test_a_guarantee_of_one_type_takes_that_type_back(miniature):
    world = miniature(A4, H4, min_run_seconds=0)
    world.queue("a")
    world.queue("b", gpuTypes=[{"product": "h100", "guaranteed": 4}])
    world.submit("a/fast", 4)
    world.submit("a/slow", 4)
    world.submit("b/owner", 4)
    world.advance(30, ticks=3)
    assert world.job("b/owner").status.plan.devices_by_node == {"n1": 4}
    assert world.job("a/slow").status.attempt == 1


def test_a_guarantee_of_any_gpus_makes_way_for_one_of_that_type(miniature):
    world = miniature(A4, H4, min_run_seconds=0)
    world.queue("a", gpus={"guaranteed": 4})
    world.queue("b", gpuTypes=[{"product": "H100", "guaranteed": 4}])
    world.submit("a/any", 4)
    assert world.job("a/any").status.plan.devices_by_node == {"n1": 4}
    world.submit("b/owner", 4, template={"spec": {"nodeSelector": {f"{GPU}.product": PRODUCTS["H100"]}}})
    world.advance(300, ticks=15)
    assert world.sizes() == {"any": 4, "owner": 4}
    assert [job.status.attempt for job in world.jobs()] == [2, 1]


def test_a_borrower_cannot_keep_devices_by_being_disrupted(miniature):
    world = miniature(A4, min_run_seconds=300)
    world.queue("a")
    world.queue("b", gpus={"guaranteed": 4})
    world.submit("a/borrower", 4)
    world.submit("b/owner", 4)
    world.advance(20)
    world.terminate(world.pods_of("a/borrower")[0])
    world.advance(40, ticks=4)
    assert world.sizes() == {"owner": 4}


def test_what_a_borrower_waits_for_is_not_kept_from_its_owner(miniature):
    world = miniature(A8)
    world.queue("a", gpus={"guaranteed": 4})
    world.queue("b", gpus={"guaranteed": 4, "limit": 4})
    for name, devices in (("a/first", 4), ("a/large", 8), ("b/over-the-limit", 6), ("b/small", 2)):
        world.submit(name, devices, seconds=1e6 if name == "b/small" else 1e4)
        world.advance(1)
    assert world.sizes() == {"first": 4, "small": 2}


def test_a_job_whose_pods_are_refused_stops_others_ever_more_rarely(miniature):
    world = miniature(A4, min_run_seconds=0)
    world.queue("a")
    world.queue("b", gpus={"guaranteed": 4})
    create = world.create

    async def refusing(item, dry_run=False):
        if (
            item["metadata"]["namespace"] == "b"
            and STAGE_LABEL in item["metadata"].get("labels", ())
            and not dry_run
        ):
            raise ApiError(403, "denied by a policy")
        return await create(item, dry_run)

    world.create = refusing
    world.submit("a/borrower", 4)
    world.submit("b/owner", 4)
    world.advance(1400, ticks=70)
    assert (world.sizes(), world.job("a/borrower").status.scheduling.preemptions) == ({"borrower": 4}, 2)
    world.create = create
    world.advance(400, ticks=20)
    assert world.sizes() == {"owner": 4}


def test_nobody_is_stopped_for_a_job_whose_dry_run_is_denied(miniature):
    world = miniature(A4, min_run_seconds=0)
    world.queue("a")
    world.queue("b", gpus={"guaranteed": 4})
    world.submit("a/borrower", 4)
    create = world.create

    async def refusing(item, dry_run=False):
        if STAGE_LABEL in item["metadata"].get("labels", ()):
            raise ApiError(403, "denied by a policy")
        return await create(item, dry_run)

    world.create = refusing
    world.submit("b/owner", 4)
    world.advance(200, ticks=10)
    assert (world.sizes(), world.job("a/borrower").status.attempt) == ({"borrower": 4}, 1)
    assert "denied by a policy" in world.job("b/owner").status.message
    world.create = create
    world.advance(120, ticks=12)
    assert world.sizes() == {"owner": 4}


def test_a_trace_pod_that_does_not_use_its_room_gives_it_up(miniature):
    world = miniature(("A100", 1))
    traced, world._report = world._report, lambda job, **data: job.name != "stuck" and traced(job, **data)
    world.submit("a/stuck", 1)
    stuck = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "Insufficient cpu",
    }
    pod = world.objects[PODS, ("a", world.job("a/stuck").trace_pod_name)]
    world.put(pod | {"status": {"phase": "Pending", "conditions": [stuck]}})
    world.advance(1)
    world.submit("b/other", 1)
    assert world.sizes() == {}
    world.advance(70)
    assert world.sizes() == {"other": 1}


@pytest.mark.parametrize("amount", ["1e400", "1e306", "1e99999"])
def test_absurd_amounts_in_other_objects_hold_nobody_up(miniature, amount):
    world = miniature(A4)
    container = {"name": "odd", "resources": {"requests": {"cpu": amount}}}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {"containers": [container]},
        "status": {"phase": "Pending"},
    }
    world.put(pod | {"metadata": {"namespace": "x", "name": "odd"}})
    del world.objects[PODS, ("x", "odd")]  # Only the operator sees it.
    world.quota("a", {"cpu": amount})
    world.submit("a/job", 4)
    assert world.sizes() == {"job": 4}


@pytest.mark.parametrize("resource", ["pods", "count/pods"])
def test_a_quota_on_pods_holds_the_whole_gang_back(miniature, resource):
    world = miniature(A4, A4)
    world.quota("a", {resource: "1"})
    world.submit("a/job", 8)
    assert (world.reason("a/job"), list(world.pods())) == ("Refused", [])


@pytest.mark.parametrize(
    ("namespace", "wanted", "outcome"),
    [
        ("lab-1", None, "labs"),
        ("lab-2", None, "two"),
        ("lab-2", "labs", "labs"),
        ("lab-1", "two", "may not use a queue two"),
        ("both", None, "spec.queue labs or two"),
        ("stranger", None, "no AutoParallelQueue lists namespace stranger"),
    ],
)
def test_a_job_uses_only_a_queue_that_lists_its_namespace(miniature, namespace, wanted, outcome):
    world = miniature(A4)
    world.queue("labs", namespaces=["lab-*", "both"])
    world.queue("two", namespaces=["lab-2", "both"])
    world.submit(f"{namespace}/job", 1, queue=wanted)
    status = world.job(f"{namespace}/job").status
    assert status.queue == outcome or (outcome in status.message and not list(world.pods()))


def test_a_job_without_output_borrows_nothing_and_is_never_stopped(miniature):
    world = miniature(A8, min_run_seconds=0)
    world.queue("a", gpus={"guaranteed": 2})
    world.priority("high", 10)
    world.submit("a/first", 1, 8, **NOT_RESUMABLE)
    world.submit("a/second", 1, **NOT_RESUMABLE)
    assert world.reason("a/second") == "CannotBorrow"
    world.submit("a/urgent", 8, priority="high")
    world.advance(300, ticks=5)
    assert world.sizes() == {"first": 2}


@pytest.mark.parametrize(("policy", "running"), [("PreemptLowerPriority", "urgent"), ("Never", "first")])
def test_priority_goes_before_age_and_preempts_if_its_class_allows(miniature, policy, running):
    world = miniature(A4, min_run_seconds=0)
    world.priority("high", 10, preemptionPolicy=policy)
    world.submit("a/first", 4)
    world.submit("a/older", 4)
    world.advance(1)
    world.submit("a/urgent", 4, priority="high")
    world.advance(30, ticks=3)
    assert world.sizes() == {running: 4}
    world.delete("a/first")
    world.advance(30, ticks=3)
    assert world.sizes() == {"urgent": 4}


def test_priority_takes_nothing_from_another_queue(miniature):
    world = miniature(A4, min_run_seconds=0)
    world.queue("a", gpus={"guaranteed": 4})
    world.queue("b")
    world.priority("high", 10)
    world.submit("a/owner", 1, 4)
    world.submit("b/urgent", 1, priority="high")
    world.advance(300, ticks=5)
    assert world.sizes() == {"owner": 4}


def test_only_a_job_that_ends_in_time_passes_a_large_one(miniature):
    world = miniature(A4)
    world.submit("a/first", 2, seconds=2000)
    for name, devices, seconds in (("large", 4, 1e5), ("long", 1, 5000), ("short", 1, 200)):
        world.advance(1)
        world.submit(f"a/{name}", devices, seconds=seconds)
    assert world.sizes() == {"first": 2, "short": 1}
    assert [world.reason(f"a/{name}") for name in ("large", "long")] == [
        "InsufficientDevices",
        "DevicesReserved",
    ]
    world.advance(1100, ticks=11)
    assert world.sizes() == {"large": 4}


def test_a_job_that_can_never_fit_holds_nobody_up(miniature):
    world = miniature(A4)
    world.queue("a", gpus={"limit": 2})
    world.submit("a/over-the-cluster", 6)
    world.submit("a/over-the-limit", 4)
    world.advance(1)
    world.submit("a/small", 1)
    assert world.sizes() == {"small": 1}


def test_a_resource_quota_sizes_a_job_and_is_never_half_taken(miniature):
    world = miniature(A8)
    world.quota("a", {f"requests.{GPU}": "3"})
    world.submit("a/first", 2, 8)
    world.submit("a/second", 2)
    assert (world.sizes(), world.reason("a/second")) == ({"first": 3}, "Refused")
    assert not world.pods_of("a/second")
    world.quota("a", {f"requests.{GPU}": "5"})
    world.settle()
    assert world.sizes() == {"first": 3, "second": 2}


def test_a_quota_on_what_only_the_plan_knows_gives_a_smaller_plan(miniature):
    world = miniature(A8)
    world.quota("a", {"memory": "5Gi"})
    world.quota(
        "b",
        {"pods": "0"},
        scopeSelector={"matchExpressions": [{"scopeName": "PriorityClass", "operator": "Exists"}]},
    )
    world.submit("a/elastic", 1, 8)
    world.submit("a/rigid", 2)
    world.submit("b/out-of-scope", 1)
    assert (world.sizes(), world.reason("a/rigid")) == ({"elastic": 2, "out-of-scope": 1}, "Refused")


def test_a_queue_counts_every_gpu_and_cuts_a_long_goodbye_short(miniature):
    world = miniature(A4)
    world.queue("a", gpus={"limit": 2})
    sidecar = {"name": "extra", "resources": {"limits": {GPU: 1}}}
    world.submit("a/sidecar", 1, template=template({}, sidecar))
    world.submit("a/slow", 1, template={"spec": {"terminationGracePeriodSeconds": 10**6}})
    assert world.job("a/sidecar").status.condition("Failed").reason == "InvalidTemplate"
    assert world.pods_of("a/slow")[0]["spec"]["terminationGracePeriodSeconds"] == 900


def test_a_flood_of_jobs_is_traced_a_few_at_a_time(miniature):
    world = miniature(A8, max_traces_per_namespace=2)
    most, settle, world.settle = [], world.settle, lambda: None
    world.after_write = lambda: most.append(
        sum("-trace" in key[1] for kind, key in world.objects if kind.name == "Pod")
    )
    for index in range(7):
        world.submit(f"a/job{index}", 1)
    settle()
    assert len(world.sizes()) == 7
    assert max(most) <= 3, "a slot passes on just before its pod is deleted"
