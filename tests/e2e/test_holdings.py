"""All that a job can hold is counted, bounded, and given back."""

import pytest

from autostage.api.resources.job import JOB_LABEL
from autostage.operator.core.objects import FINALIZER
from tests.e2e.admission_chain import applied
from tests.e2e.gating import paused
from tests.operator.driving import (
    ELASTIC,
    POOL_LABEL,
    Pool,
    await_phase,
    await_reason,
    gpu_pool,
    holding,
    operator_process,
    queues,
    stage_pods,
)
from tests.operator.fixtures import GPU, exited

MIG, AMD = "nvidia.com/mig-3g.40gb", "amd.com/gpu"


def used(cluster, queue="team"):
    return cluster.get("apq", queue)["status"]["gpus"]["used"]


def limited(cluster, gpus):
    return {"namespaces": [cluster.namespace], "gpus": {"guaranteed": gpus, "limit": gpus}}


def test_no_container_takes_accelerators_past_a_queue(namespace):
    def asking(resource, name="embed"):
        return [{"name": name, "image": "embed", "resources": {"limits": {resource: 8}}}]

    cases = {
        "init": {"pod": {"initContainers": asking(GPU)}},
        "sidecar": {"pod": {"containers": asking(AMD)}},
        "slices": {"pod": {"containers": asking(MIG, "trainer")}, "devices": {"type": "cpu", "min": 2}},
        "tpus": {"pod": {"containers": asking("google.com/tpu", "trainer")}},
    }
    with queues(namespace, team=limited(namespace, 2)), gpu_pool(namespace, 1, 8) as pool:
        namespace.apply(*(pool.job(name, **spec) for name, spec in cases.items()))
        for name in cases:
            assert "GPUs" in await_reason(namespace, name, "Failed", "InvalidTemplate")
    assert not namespace.items("pods")


@pytest.mark.parametrize("resource", [MIG, AMD])
@pytest.mark.quick_cases(1)
def test_slices_and_other_makers_gpus_are_devices_that_a_queue_counts(namespace, resource):
    labels = {
        POOL_LABEL: "odd",
        "amd.com/gpu.product-name": "AMD_Instinct_MI300X",
        "amd.com/gpu.vram": "192G",
    }
    node = namespace.node(
        f"odd-{namespace.namespace}",
        labels,
        {resource: "4"},
        [{"key": resource, "effect": "NoSchedule"}],
        "hold",
    )
    with queues(namespace, team=limited(namespace, 1)), node as name:
        pool, trainer = (
            Pool(namespace, "odd", [name]),
            {"name": "trainer", "resources": {"limits": {resource: 1}}},
        )
        one = {"pod": {"containers": [trainer]}, "devices": {}, "parallelism": {}}
        pool.run(pool.job("first", **one))
        pool.submit(pool.job("second", **one))
        await_reason(namespace, "second", "Admitted", "QueueLimit")
        (pod,) = stage_pods(namespace, "first")
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {resource: "1"}
        namespace.wait(lambda: used(namespace) == 1, "the queue to count it")


def test_orphans_count_for_their_queue_and_yield_to_a_guarantee(cluster):
    with cluster.fresh_namespace() as a, cluster.fresh_namespace() as b, gpu_pool(a, 1, 4) as pool:
        borrower = {"namespaces": [a.namespace], "gpus": {"limit": 2}}
        with queues(cluster, team=borrower, owner=limited(b, 4)):
            pool.run(pool.job("left", output={}))
            a.kubectl("delete", "apj", "left", "--cascade=orphan")
            pool.submit(pool.job("next", output={}))
            await_reason(a, "next", "Admitted", "QueueLimit")
            assert (len(holding(a, "left")), used(a)) == (2, 2)

            a.kubectl("delete", "apj", "next")
            theirs = Pool(b, pool.name, pool.nodes)
            theirs.run(theirs.job(devices={"min": 4}))
            a.wait(lambda: not a.items("pods"), "the orphans to go")


def test_a_trace_pod_displaces_nobody_and_has_a_deadline(cluster):
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000}
    urgent["metadata"] = {"name": "urgent"}
    large = {"containers": [{"name": "trainer", "resources": {"requests": {"cpu": 8}}}]}
    with (
        cluster.fresh_namespace() as a,
        cluster.fresh_namespace() as b,
        applied(cluster, urgent),
        gpu_pool(a, 1, 2) as pool,
    ):
        pods = pool.run(pool.job(pod=large))
        b.apply(pool.job(pod=large | {"priorityClassName": "urgent"}))
        assert "preemptionPolicy=Never" in await_reason(b, "job", "Admitted", "Unschedulable")
        assert pool.running("job", attempt=1) == pods
        assert b.items("pods")[0]["spec"]["activeDeadlineSeconds"] == 3600

        a.kubectl("delete", "apj", "job")
        b.apply(pool.job("hangs", pod={"activeDeadlineSeconds": 2}))
        assert "after 2 s" in await_reason(b, "hangs", "Failed", "TraceTimeout")


def test_a_report_of_the_last_step_but_one_does_not_switch_off_sharing(cluster):
    with cluster.fresh_namespace() as a, cluster.fresh_namespace() as b, gpu_pool(a, 1, 4) as pool:
        teams = {
            name: {"namespaces": [one.namespace], "minRunSeconds": 0} for name, one in (("a", a), ("b", b))
        }
        with queues(cluster, **teams):
            pool.run(pool.job(**ELASTIC))
            pool.report_step("job", ELASTIC["training"]["steps"] - 1, seconds=0.001)
            a.wait(lambda: "progress" in a.get("apj", "job")["status"], "the report to be read")
            theirs = Pool(b, pool.name, pool.nodes)
            theirs.run(theirs.job(**ELASTIC | {"devices": {}}))


def test_an_absurd_node_stops_nobody(namespace):
    absurd = dict.fromkeys((GPU, "cpu", "memory", "pods"), "1e30")
    taint, tolerant = {"key": "odd", "effect": "NoSchedule"}, [{"key": "odd", "operator": "Exists"}]
    with (
        gpu_pool(namespace) as pool,
        namespace.node("absurd", {POOL_LABEL: "absurd"}, absurd, [taint], "hold"),
    ):
        odd = Pool(namespace, "absurd", ["absurd"])
        odd.submit(odd.job("odd", pod={"tolerations": tolerant}, **ELASTIC))
        pool.run(pool.job())
        namespace.wait(lambda: namespace.get("apj", "odd")["status"]["phase"] != "Tracing", "a verdict")
        assert "InternalError" not in namespace.kubectl("describe", "apj", "odd")


def test_a_finished_job_keeps_only_its_report_plan_and_logs(namespace):
    namespace.kubectl("create", "quota", "services", "--hard=services=1")
    namespace.config_map("code", {"train.py": ""})
    with gpu_pool(namespace) as pool:
        for name in pool.run(pool.job("one", code={"configMap": "code"})):
            pool.set_status(name, exited(0))
        await_phase(namespace, "one", "Succeeded", released=True)
        pool.run(pool.job("two"))

    def left():
        kinds = "pods,services,configmaps,serviceaccounts,roles,rolebindings,networkpolicies"
        items = namespace.items(kinds, f"{JOB_LABEL}=one")
        return sorted(item["metadata"]["name"].split("-", 2)[-1] for item in items)

    namespace.wait(lambda: left() == ["a1", "a1-stage0", "a1-stage1", "report"], "the rest to go")


def test_a_job_that_finishes_unseen_is_not_run_again(namespace):
    with gpu_pool(namespace) as pool:
        pods = pool.run(pool.job())
        with paused(operator_process(namespace)):
            for name in pods:
                pool.set_status(name, exited(0))
            namespace.kubectl("delete", "pod", *pods, "--force", "--wait=false")
            assert namespace.get("pod", pods[0])["metadata"]["finalizers"] == [FINALIZER]
        await_phase(namespace, "job", "Succeeded", attempt=1, timeout=120)
        namespace.wait(lambda: not namespace.items("pods"), "the pods to be let go")
