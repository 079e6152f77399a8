"""What the operator exports about jobs, queues and GPUs, against the miniature cluster's own books."""

import re
from pathlib import Path

import pytest
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from autostage.api.documents.assignment import METRICS_PORT
from autostage.operator.kube.client import QUEUES
from autostage.operator.monitoring.gpus import LINGER_SECONDS
from autostage.operator.monitoring.leader import LeaderOnlyCollector
from tests.monitoring import promtool
from tests.operator.fixtures import exited
from tests.operator.miniature import STOP_SECONDS

A4, A8, H4 = ("A100", 4), ("A100", 8), ("H100", 4)


def exposition(world, leading=True):
    return generate_latest(LeaderOnlyCollector(lambda: leading, world.collectors)).decode()


def scrape(world):
    """By the name without its prefix, and the labels' values in the order of their names."""
    return {
        (sample.name.removeprefix("autostage_"), *(v for _, v in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(exposition(world))
        for sample in family.samples
    }


def test_a_queues_use_and_waits_are_shown_until_it_goes(miniature):
    world = miniature(A4, H4)
    types = [{"product": "H100", "guaranteed": 2, "limit": 2}, {"product": "H100"}]
    world.queue("a", gpus={"guaranteed": 4, "limit": 6}, gpuTypes=types)
    world.submit("a/first", 2)
    world.submit("a/second", 4)
    world.submit("a/late", 2)
    world.submit("homeless/job", 1)
    world.advance(100, ticks=2)
    seen = scrape(world)
    amounts = ("used", "guaranteed", "limit")
    assert [seen[f"queue_{amount}_devices", "gpu", "a"] for amount in amounts] == [6, 4, 6]
    assert [seen[f"queue_{amount}_gpus", "H100", "a"] for amount in amounts] == [2, 2, 2]
    assert ("queue_limit_devices", "cpu", "a") not in seen
    assert seen["queue_waiting_jobs", "gpu", "a"] == seen["queue_waiting_jobs", "gpu", "(none)"] == 1
    assert seen["queue_oldest_wait_seconds", "gpu", "a"] == 100
    assert seen["job_status_phase", "late", "Waiting", "QueueLimit", "a"] == 1
    assert (seen["job_status_devices", "second", "a"], seen["job_status_devices", "late", "a"]) == (4, 0)

    world.delete("a/first")
    world.advance(STOP_SECONDS)
    seen = scrape(world)
    assert seen["queue_oldest_wait_seconds", "gpu", "a"] == 0
    assert seen["queue_wait_duration_seconds_count", "a"] == 3
    assert seen["queue_wait_duration_seconds_sum", "a"] == 100 + STOP_SECONDS
    assert not any("first" in key for key in seen)

    world.remove(world.objects[QUEUES, ("", "a")])
    world.settle()
    assert 'queue="a"' not in exposition(world)


def test_time_in_suspension_is_no_wait(miniature):
    world = miniature(A4)
    world.submit("a/job", 1, suspend=True)
    world.advance(500)
    raw = world.job("a/job").raw
    world.put(
        raw | {"spec": raw["spec"] | {"suspend": False}, "metadata": raw["metadata"] | {"generation": 2}}
    )
    world.settle()
    seen = scrape(world)
    assert [seen[f"queue_wait_duration_seconds_{part}", "(none)"] for part in ("count", "sum")] == [1, 0]


def test_gpu_seconds_follow_the_pods_through_a_preemption_and_go_with_the_last_job(miniature):
    world = miniature(A8, min_run_seconds=0)
    world.queue("a")
    world.queue("b", gpus={"guaranteed": 8})
    expected = {"a": 0, "b": 0}

    def run(seconds):
        for _ in range(seconds // 5):
            for pod, _, gpus in world.pods():
                expected[pod["metadata"]["namespace"]] += 5 * gpus
            world.advance(5)

    world.submit("a/borrower", 6)
    run(50)
    world.submit("b/owner", 4)
    run(50)
    seen = scrape(world)
    assert (seen["tenant_gpus", "a"], seen["tenant_gpus", "b"], seen["cluster_gpus",]) == (0, 4, 8)
    assert (seen["queue_preemptions_total", "a"], seen["queue_preemptions_total", "b"]) == (1, 0)
    assert seen["job_status_preemptions_total", "borrower", "a"] == 1

    world.delete("a/borrower")
    world.delete("b/owner")
    run(30)
    assert {name: scrape(world)["tenant_gpu_seconds_total", name] for name in "ab"} == expected
    assert expected == {"a": 6 * (50 + STOP_SECONDS), "b": 4 * 50}
    world.advance(LINGER_SECONDS)
    assert "tenant=" not in exposition(world)


def test_a_jobs_restarts_outlive_the_operator_and_a_pods_own_words_are_no_label(miniature):
    world = miniature(A4)
    world.submit("a/job", 1, backoffLimit=1)

    def crash():
        (pod,) = world.pods_of("a/job")
        world.put(pod | {"status": exited(1, {"reason": "MyOwnWords", "message": ""})})
        world.settle()

    crash()
    world.restart()
    world.settle()
    assert world.reason("a/job") == "MyOwnWords" and "MyOwnWords" not in exposition(world)
    assert scrape(world)["job_status_restarts_total", "job", "a"] == 1
    world.advance(5)
    crash()
    assert world.job("a/job").status.phase == "Failed" and "autostage_dev_job" not in exposition(world)


def test_the_metrics_keep_the_conventions_are_documented_and_come_from_the_leader_only(miniature):
    world = miniature(A4)
    world.queue("a", gpus={"limit": 2}, gpuTypes=[{"product": "A100", "limit": 2}])
    world.submit("a/job", 1)
    text = generate_latest(REGISTRY).decode() + exposition(world)
    assert not re.search(r"[{,](namespace|job|pod|instance|service|container|endpoint)=", text)
    names = {name for name in re.findall(r"# TYPE (autostage_\w+)", text) if not name.endswith("_created")}
    manual = (Path(__file__).parents[3] / "docs/reference/metrics.md").read_text()
    assert names and names <= set(re.findall(r"autostage_\w+", manual))
    assert exposition(world, leading=False) == ""
    promtool("check", "metrics", stdin=text)


@pytest.mark.parametrize(
    ("enabled", "own", "expected"),
    [
        (True, {}, {"prometheus.io/scrape": "true", "prometheus.io/port": str(METRICS_PORT)}),
        (True, {"prometheus.io/scrape": "true"}, {"prometheus.io/scrape": "true"}),
        (False, {}, {}),
    ],
)
def test_stage_pods_get_scrape_annotations_unless_the_template_has_its_own(miniature, enabled, own, expected):
    world = miniature(A4, scrape_annotations=enabled)
    world.submit("a/job", 1, template={"metadata": {"annotations": own}})
    (pod,) = world.pods_of("a/job")
    assert {k: v for k, v in pod["metadata"]["annotations"].items() if "prometheus" in k} == expected
