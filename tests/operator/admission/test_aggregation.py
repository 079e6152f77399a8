"""Slots for aggregation: who gets them, that they are never oversubscribed, and what a loss costs."""

import random
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from autostage.api.documents.assignment import Assignment
from autostage.api.hardware.cluster_settings import (
    AGGREGATOR_LABEL,
    SLOTS_LABEL,
    SWITCH_SLOT_LABEL,
    ClusterSettings,
)
from autostage.api.resources.job import STAGE_LABEL
from autostage.operator.core.objects import name_of
from autostage.operator.kube.client import CONFIG_MAPS, ApiError
from autostage.operator.nodes.inventory import topology_for
from tests.operator.fixtures import GPU, exited, graph, node, spec_of, template
from tests.operator.miniature import PRODUCTS, STOP_SECONDS, Miniature

POINTS = 4
REPLICAS = {"placer": "dp", "stages": 1, "tensor": 1, "sharded": False, "replicas": 4}
PINNED = REPLICAS | {"gradientExchange": "aggregator"}
TALKATIVE = graph(4, 2**27)
QUIET = graph(4, 2**12)
"""It gains nothing from aggregators."""
ETHERNET = ClusterSettings.model_validate({"fabric": {"tcp": {"gigabitsPerSecond": 5}}})
SHARP = {
    "name": "sharp",
    "speed": {"gigabitsPerSecond": 25, "latencyMicroseconds": 10},
    "switchReduction": {"slots": 1, "features": ["CollNet", "NVLS"]},
}


def point(name, slots=1, labels=None, **spec):
    return node(name, labels={SLOTS_LABEL: str(slots), **(labels or {})}, **spec)


def held_by_pods(cluster):
    switch = {
        pod["metadata"]["ownerReferences"][0]["uid"]
        for pod, _, _ in cluster.pods()
        if SWITCH_SLOT_LABEL in pod["metadata"]["labels"]
    }
    return Counter(name for _, name in cluster.aggregators()) + Counter(sharp=len(switch))


@pytest.fixture
def make():
    """Clusters of one-GPU nodes, whose slots are checked against their pods after every write."""
    with ExitStack() as stack:

        def cluster(nodes=8, points=POINTS, **settings):
            settings.setdefault("cluster", ETHERNET)
            made = stack.enter_context(closing(Miniature(*[("A100", 1)] * nodes, **settings)))
            for index in range(points):
                made.put(point(f"p{index}", taints=[{"key": SLOTS_LABEL, "effect": "NoSchedule"}]))

            def check():
                assert max(held_by_pods(made).values(), default=0) <= 1

            made.after_write = check
            return made

        yield cluster


def submit(cluster, name, model=TALKATIVE, parallelism=REPLICAS, **more):
    cluster.submit(name, 4, model=model, parallelism=parallelism, **more)


def status(cluster, name):
    return cluster.job(name).status


def methods(cluster):
    return {job.name: job.status.plan.exchange for job in cluster.jobs() if job.status.phase == "Running"}


def gauges(cluster):
    samples = (
        s for collector in cluster.collectors for family in collector.collect() for s in family.samples
    )
    return {
        (s.name.removeprefix("autostage_aggregation_"), s.labels["kind"]): s.value
        for s in samples
        if s.name.startswith("autostage_aggregation_") and s.value
    }


def test_a_job_that_gains_gets_aggregators_and_frees_them_when_it_ends(make):
    cluster = make()
    submit(cluster, "a/job", seconds=1)
    plan = status(cluster, "a/job").plan
    assert plan.step_seconds < 0.8 * plan.step_seconds_without_slots
    assert {(name_of(pod), name) for pod, name in cluster.aggregators()} == {
        (one.name, one.node) for one in plan.aggregators
    }
    text = cluster.objects[CONFIG_MAPS, ("a", plan.config_map)]["data"]["assignment.json"]
    whole = Assignment.from_json(text).plan
    assert whole.exchange.aggregators == [one.node for one in plan.aggregators] == ["p0", "p1", "p2", "p3"]
    assert {one.name for one in whole.nodes} == set(plan.devices_by_node)
    assert gauges(cluster) == {("slots", "aggregator"): POINTS, ("used_slots", "aggregator"): POINTS}
    cluster.advance(60, 4)
    assert status(cluster, "a/job").phase == "Succeeded"
    assert not held_by_pods(cluster)
    assert gauges(cluster) == {("slots", "aggregator"): POINTS}


def test_slots_go_only_where_they_help_or_are_pinned(make):
    cluster = make(nodes=12)
    submit(cluster, "a/quiet", QUIET)
    submit(cluster, "a/fragile", output={"discard": True})
    submit(cluster, "a/pinned", QUIET, PINNED)
    assert methods(cluster) == {"quiet": "ring", "fragile": "ring", "pinned": "aggregator"}


def test_a_job_without_a_slot_starts_at_once_and_says_so_also_after_a_restart_of_the_operator(make):
    cluster = make()
    submit(cluster, "a/first")
    for pod, _ in cluster.aggregators():  # as a tenant can
        labels = pod["metadata"]["labels"].items()
        cluster.put(
            pod | {"metadata": pod["metadata"] | {"labels": dict(labels - {(AGGREGATOR_LABEL, "0")})}}
        )
    cluster.restart()
    cluster.settle()
    submit(cluster, "b/second", parallelism=PINNED)
    assert methods(cluster) == {"first": "aggregator", "second": "ring"}
    (note,) = (note for note in status(cluster, "b/second").plan.notes if "all-reduce" in note)
    assert "no slot for aggregation was free" in note


@pytest.mark.parametrize("order", [1, -1])
def test_of_jobs_that_start_together_the_one_that_gains_most_gets_the_slots(make, order):
    cluster = make()
    for name, model in [("a/quiet", QUIET), ("b/talkative", TALKATIVE)][::order]:
        submit(cluster, name, model, PINNED, settle=False)
    cluster.settle()
    assert len(status(cluster, "b/talkative").plan.aggregators) == POINTS
    assert methods(cluster)["quiet"] == "ring"


def test_jobs_that_planned_on_the_same_points_spread_over_the_others(make):
    cluster = make(nodes=16, points=4 * POINTS)
    for name in "abcd":
        submit(cluster, f"{name}/{name}", settle=False)
    cluster.settle()
    assert len(held_by_pods(cluster)) == 4 * POINTS


def test_slots_pass_to_a_job_that_gains_far_more_after_the_minimum_run_and_stay(make):
    cluster = make()
    submit(cluster, "a/quiet", QUIET, PINNED, seconds=1e7)
    submit(cluster, "b/talkative")
    cluster.advance(50, 5)
    assert methods(cluster) == {"quiet": "aggregator", "talkative": "ring"}
    cluster.advance(100, 10)
    assert methods(cluster) == {"quiet": "ring", "talkative": "aggregator"}
    assert len(held_by_pods(cluster)) == POINTS
    cluster.advance(8000, 20)
    for job in cluster.jobs():
        assert (job.status.attempt, job.status.scheduling.resizes, job.status.restarts) == (2, 1, 0)


def test_equals_do_not_take_each_others_slots_but_inherit_them(make):
    cluster = make()
    submit(cluster, "a/first")
    submit(cluster, "b/second")
    cluster.advance(2000, 10)
    assert [job.status.attempt for job in cluster.jobs()] == [1, 1]
    first = cluster.job("a/first").raw
    cluster.put(
        first | {"spec": first["spec"] | {"suspend": True}, "metadata": first["metadata"] | {"generation": 2}}
    )
    cluster.advance(5 * STOP_SECONDS, 5)
    assert methods(cluster) == {"second": "aggregator"}


@pytest.mark.parametrize(("model", "seconds"), [(QUIET, 1e7), (TALKATIVE, 40)])
def test_no_job_is_restarted_for_a_gain_that_does_not_repay_it(make, model, seconds):
    cluster = make(points=0)
    submit(cluster, "a/job", model, PINNED, seconds=seconds)
    assert "the cluster has no slot" in status(cluster, "a/job").plan.notes[0]
    cluster.advance(status(cluster, "a/job").plan.step_seconds * 440)
    cluster.advance(61 * (model is QUIET) + 1)
    for index in range(POINTS):
        cluster.put(point(f"p{index}"))
    cluster.advance(200, 20)
    assert status(cluster, "a/job").attempt == 1


def _crash(cluster, pod):
    cluster.put(pod | {"status": exited(137, reason="OOMKilled")})


def _freeze(cluster, _):
    stage = cluster.pods_of("a/job")[0]
    cluster.put(stage | {"status": exited(1, {"reason": "AggregatorLost", "message": "silent"})})


LOSSES = {
    "crash": _crash,
    "freeze": _freeze,
    "eviction": lambda cluster, pod: cluster.terminate(pod),
    "dead node": lambda cluster, pod: cluster.set_ready(pod["spec"]["nodeName"], False),
}


def assert_goes_on_with_all_reduce(cluster):
    found = status(cluster, "a/job")
    assert (found.phase, found.attempt, found.failures, found.plan.exchange) == ("Running", 2, 0, "ring")
    assert "an aggregator was lost" in found.plan.notes[0]
    assert not held_by_pods(cluster)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_aggregator_is_a_disruption_and_aggregators_are_tried_again_later(make, loss):
    cluster = make(points=POINTS + 1)
    submit(cluster, "a/job", backoffLimit=0)
    cluster.advance(10)
    LOSSES[loss](cluster, next(cluster.aggregators())[0])
    cluster.advance(120, 12)
    assert_goes_on_with_all_reduce(cluster)
    assert status(cluster, "a/job").last_failure.reason == "AggregatorLost"
    cluster.restart()
    cluster.advance(600, 3)
    assert status(cluster, "a/job").attempt == 2
    cluster.advance(400, 10)
    assert methods(cluster) == {"job": "aggregator"}


def test_an_aggregator_that_never_starts_is_done_without(make):
    cluster = make(start_timeout_seconds=100)
    cluster.slow_nodes = {"p1"}
    submit(cluster, "a/job", backoffLimit=0)
    assert status(cluster, "a/job").phase == "Starting"
    cluster.advance(160, 16)
    assert_goes_on_with_all_reduce(cluster)


@pytest.mark.parametrize("code", [403, 422])
def test_an_aggregator_that_the_cluster_refuses_is_done_without(make, code):
    def refuse(item):
        if AGGREGATOR_LABEL in item["metadata"]["labels"]:
            raise ApiError(code, "not here")

    cluster = make()
    cluster.before_create = refuse
    submit(cluster, "a/job")
    cluster.advance(30, 6)
    assert_goes_on_with_all_reduce(cluster)


@pytest.mark.parametrize(("points", "reason"), [(POINTS, "UserCodeError"), (0, "AggregatorLost")])
def test_a_jobs_own_failure_still_counts(make, points, reason):
    cluster = make(points=points)
    submit(cluster, "a/job")
    for pod, _ in cluster.aggregators():
        _crash(cluster, pod)
    cluster.put(cluster.pods_of("a/job")[0] | {"status": exited(1, {"reason": reason, "message": "no"})})
    cluster.settle()
    found = status(cluster, "a/job")
    assert (found.failures, found.scheduling.no_aggregators_until) == (1, None)


def test_a_quota_without_room_for_aggregators_does_not_hold_the_job_up(make):
    cluster = make()
    cluster.quota("a", {"pods": "5"})
    submit(cluster, "a/job")
    assert methods(cluster) == {"job": "ring"}
    assert "ResourceQuota" in status(cluster, "a/job").plan.notes[0]
    cluster.advance(3000, 30)
    assert status(cluster, "a/job").attempt == 1


def test_a_job_keeps_its_slots_when_it_grows(make):
    cluster = make(nodes=4, points=8)
    busy = graph(4, 2**26)
    shape = {key: value for key, value in PINNED.items() if key != "replicas"}
    training = {"steps": 10**6, "globalBatchSize": 9600}
    cluster.submit("a/job", 4, 8, model=busy, parallelism=shape, training=training)
    before = set(held_by_pods(cluster))
    for index in range(4, 8):
        cluster.put(node(f"n{index}", 1, labels={f"{GPU}.product": PRODUCTS["A100"]}))
    cluster.advance(200, 20)
    assert cluster.sizes() == {"job": 8}
    assert before and before <= set(held_by_pods(cluster))


def test_switches_are_turned_on_for_as_many_jobs_as_they_have_slots(make):
    cluster = make(points=0, cluster=ClusterSettings.model_validate({"networkProfiles": [SHARP]}))
    greedy = template({"env": [{"name": "NCCL_COLLNET_ENABLE", "value": "1"}]})
    greedy["metadata"] = {"labels": {SWITCH_SLOT_LABEL: "sharp"}}
    submit(cluster, "a/first")
    submit(cluster, "b/second", template=greedy)
    assert methods(cluster) == {"first": "switch", "second": "ring"}
    for name, value in (("a/first", "1"), ("b/second", "0")):
        for pod in cluster.pods_of(name):
            variables = pod["spec"]["containers"][0]["env"]
            found = [(v["name"], v["value"]) for v in variables if v["name"].endswith("_ENABLE")]
            assert found == [("NCCL_COLLNET_ENABLE", value), ("NCCL_NVLS_ENABLE", value)]
    assert gauges(cluster) == {("slots", "switch"): 1, ("used_slots", "switch"): 1}
    cluster.delete("a/first")
    cluster.advance(150, 15)
    assert methods(cluster) == {"second": "switch"}


@pytest.mark.parametrize("seed", range(4))
def test_slots_are_never_oversubscribed_whatever_happens(make, seed):
    cluster, chance = make(nodes=12, min_run_seconds=10), random.Random(seed)
    for turn in range(30):
        act, names = chance.random(), ["/".join(job.key) for job in cluster.jobs()]
        if chance.random() < 0.3:
            cluster.kill_after(chance.randrange(12))
        if act < 0.4 and len(names) < 4:
            submit(cluster, f"t{turn}/job", chance.choice([QUIET, TALKATIVE]), PINNED, settle=act < 0.2)
        elif act < 0.55 and names:
            cluster.delete(chance.choice(names))
        elif act < 0.65 and (pods := list(cluster.aggregators())):
            cluster.terminate(chance.choice(pods)[0])
        cluster.advance(chance.choice([1, 12, 30]))
    cluster.advance(120, 12)
    phases = Counter(job.status.phase for job in cluster.jobs())
    assert phases["Running"] == min(phases.total(), 3)
    assert not any(job.status.failures for job in cluster.jobs())


def test_an_aggregator_has_the_jobs_image_and_identity_and_nothing_else(make):
    cluster = make()
    trainer = {
        "image": "mine",
        "env": [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        "securityContext": {"runAsUser": 7, "privileged": True},
        "resources": {"limits": {"memory": "32Gi"}},
    }
    pod = {"imagePullSecrets": [{"name": "pull"}], "volumes": [{"name": "data", "emptyDir": {}}]}
    submit(cluster, "a/job", template=template(trainer, {"name": "sidecar", "image": "other"}, **pod))
    made, _ = next(cluster.aggregators())
    spec, (container,) = made["spec"], made["spec"]["containers"]
    assert STAGE_LABEL not in made["metadata"]["labels"]
    assert (container["image"], spec["imagePullSecrets"]) == ("mine", pod["imagePullSecrets"])
    assert container["securityContext"] == {
        "runAsUser": 7,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    assert container["resources"]["limits"] == {"memory": "2Gi"}
    assert not spec["automountServiceAccountToken"]
    assert {volume["name"] for volume in spec["volumes"]} == {"autostage-assignment", "tmp"}
    assert "TOKEN" not in {variable["name"] for variable in container["env"]}


def _selects(selector, pod):
    labels = pod["metadata"]["labels"]
    rules = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        labels[rule["key"]] in rule["values"] for rule in rules
    )


def test_only_a_jobs_own_pods_reach_its_aggregators_and_ranks(make):
    cluster = make(points=2 * POINTS)
    submit(cluster, "a/first")
    submit(cluster, "a/second")
    policies = [item["spec"] for item in cluster.objects.values() if item["kind"] == "NetworkPolicy"]
    pods = [pod for pod, *_ in (*cluster.pods(), *cluster.aggregators())]
    for target in pods:
        rules = [rule for one in policies if _selects(one["podSelector"], target) for rule in one["ingress"]]
        peers = [peer["podSelector"] for rule in rules if "ports" not in rule for peer in rule["from"]]
        for source in pods:
            same = source["metadata"]["ownerReferences"] == target["metadata"]["ownerReferences"]
            assert any(_selects(peer, source) for peer in peers) == same


def test_a_node_list_offers_the_points_that_the_job_could_use(make):
    cluster = make(points=1)
    submit(cluster, "a/job", parallelism=PINNED)
    nodes = [
        node("gpus", 8, labels={"pool": "gpu"}),
        point("p0"),
        point("good", 3, {"topology.kubernetes.io/zone": "z"}),
        point("arm", labels={"kubernetes.io/arch": "arm64"}),
        point("cordoned", unschedulable=True),
        point("tainted", taints=[{"key": "other", "effect": "NoSchedule"}]),
        point("small", cpu="500m"),
        point("none", 0),
        point("misspelt", "two"),
    ]
    spec = spec_of(output={"claimName": "runs"}, template=template(nodeSelector={"pool": "gpu"}))
    pods = [pod for pod, _ in cluster.aggregators()]
    (found,) = topology_for(spec, nodes, pods).aggregation_points
    assert (found.name, found.slots, found.zone) == ("good", 3, "z")
    assert len(topology_for(spec, nodes, []).aggregation_points) == 2


def test_the_pins_on_how_a_stage_runs_reach_its_pods(make):
    cluster = make(points=0)
    training = {"steps": 1000, "globalBatchSize": 96, "compile": True, "gradientCompression": "bf16"}
    submit(cluster, "a/job", parallelism=REPLICAS | {"streams": True, "bucketMib": 7}, training=training)
    stored = cluster.objects[CONFIG_MAPS, ("a", status(cluster, "a/job").plan.config_map)]
    plan = Assignment.from_json(stored["data"]["assignment.json"]).plan
    assert plan.compiled and plan.streams
    assert (plan.exchange.compression, plan.exchange.bucket_bytes) == ("bf16", 7 * 2**20)
