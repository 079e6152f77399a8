"""Plans made for nodes and racks, run on this machine against plain PyTorch."""

import shutil

import pytest
import torch

from autostage import placement
from autostage.api.documents.reports import Progress
from autostage.api.errors import UserError
from autostage.api.hardware.topology import AggregationPoint, Topology
from autostage.runtime.checkpoint.formats.opening import read_checkpoint
from tests.placement.builders import node
from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import small_runs

MODEL = "language_models:language_model"
WIDE = "replicated_models:wide"


def planned(assignment, racks, points=()):
    """`racks` has the ranks of each node of each rack, and `points` the rack of each aggregation point."""
    nodes = [
        node(f"node-{rack}-{index}", ranks, None, switches=[f"rack-{rack}"])
        for rack, sizes in enumerate(racks)
        for index, ranks in enumerate(sizes)
    ]
    offered = [
        AggregationPoint(name=f"point-{i}", switches=[f"rack-{rack}"]) for i, rack in enumerate(points)
    ]
    slow = {"tcp": {"gigabitsPerSecond": 1e-4}}
    topology = Topology(device_type="cpu", nodes=nodes, aggregation_points=offered, fabric=slow)
    return placement.plan(harness.graph_of(assignment), topology, assignment.spec)


def spread(plan, **routes):
    """The same plan with these routes for each stage."""
    exchange = plan.exchange.model_dump() | {"method": "hierarchical", "routes": [routes] * len(plan.stages)}
    return plan.model_validate(plan.model_dump() | {"exchange": exchange})


@pytest.mark.parametrize(
    ("method", "racks", "points", "tiers", "aggregators"),
    [
        pytest.param("ring", [[1, 1], [1, 1]], (), 0, 0, marks=pytest.mark.slow),
        pytest.param("hierarchical", [[1, 1], [1, 1]], (), 1, 0, marks=pytest.mark.slow),
        ("hierarchical", [[2, 1], [1]], (), 2, 0),
        pytest.param("aggregator", [[1, 1, 1, 1]], (0, 0, 0), 0, 3, marks=pytest.mark.slow),
        ("aggregator", [[1, 1], [1, 1]], (0, 1), 0, 2),
        ("aggregator", [[2, 2]], (0,), 1, 1),
    ],
    ids=str,
)
def test_four_replicas_match_plain_pytorch(method, racks, points, tiers, aggregators, tmp_path):
    assignment = job(WIDE, training={"maxGradNorm": 0.5}, replicas=4, sharded=False, microbatches=2)
    assignment.spec.parallelism.gradient_exchange, assignment.spec.parallelism.bucket_mib = method, 1
    plan = planned(assignment, racks, points)
    assert (plan.exchange.method, len(plan.exchange.aggregators)) == (method, aggregators)
    assert sum(len(routes.tiers) for routes in plan.exchange.routes) == tiers
    check(assignment, tmp_path, plan)


@pytest.mark.slow
def test_domains_whose_ranks_interleave_match_plain_pytorch(tmp_path):
    """The second owners of the first tier are ranks 3, 2 and 5, in that order."""
    assignment = job(WIDE, training={"globalBatchSize": 12}, replicas=6, sharded=False)
    tiers = [[0, 1, 1, 0, 2, 2], [0, 0, 0, 0, 1, 1]]
    check(assignment, tmp_path, spread(harness.plan_of(assignment), tiers=tiers))


@pytest.mark.parametrize("schedule", [pytest.param("interleaved", marks=pytest.mark.slow), "zero-bubble"])
@pytest.mark.parametrize("method", ["hierarchical", "aggregator"])
@pytest.mark.usefixtures("shared_trace")
def test_stages_with_tied_weights_match_plain_pytorch(method, schedule, tmp_path):
    pins = {"stages": 2, "replicas": 2, "microbatches": 2, "schedule": schedule, "gradientExchange": method}
    assignment = job(MODEL, **pins)
    plan = planned(assignment, [[1, 1, 1, 1]], (0, 0))
    if method == "hierarchical":  # Two replicas would get no tier from the planner.
        plan = spread(plan, tiers=[[0, 0]])
    assert plan.exchange.method == method and len(plan.exchange.routes) == 2
    check(assignment, tmp_path, plan)


def test_sparse_gradients_pass_beside_the_aggregators(tmp_path):
    assignment = job(WIDE, {"sparse": True}, replicas=2, gradientExchange="aggregator")
    assert harness.plan_of(assignment).exchange.aggregators == ["local"]
    check(assignment, tmp_path)


@pytest.mark.parametrize(
    ("compression", "method", "least", "most"),
    [
        pytest.param("bf16", "ring", 1e-4, 1e-2, marks=pytest.mark.slow),
        ("bf16", "aggregator", 1e-4, 1e-2),
        ("powersgd", "ring", 1e-3, 0.2),
    ],
)
def test_compression_changes_the_updates_a_little(compression, method, least, most, tmp_path):
    settings = {"gradientCompression": compression, "steps": 6}
    if compression == "powersgd":
        settings["compressionRank"] = 1  # With three classes, a higher one would be nearly exact.
    assignment = job(WIDE, training=settings, replicas=2, gradientExchange=method, bucketMib=1)
    actual, expected = harness.train(assignment, tmp_path), harness.plain(assignment)
    assert least < harness.update_error(actual, expected) < most


@pytest.mark.parametrize(
    ("how", "words"),
    [("SIGKILL", "was killed"), pytest.param("SIGSTOP", "has not answered", marks=pytest.mark.slow)],
)
def test_a_run_that_loses_its_aggregator_goes_on_from_its_checkpoint(how, words, tmp_path):
    settings = {"steps": 6, "checkpointEverySteps": 1, "peerTimeoutSeconds": 5}
    params = {"how": how, "mark": str(tmp_path / "struck")}
    pins = {"replicas": 2, "gradientExchange": "aggregator"}
    assignment, events = job("replicated_models:losing_an_aggregator", params, training=settings, **pins), []
    actual = harness.train(assignment, tmp_path / "run", observe=events.append)
    said = " ".join(event for event in events if not isinstance(event, Progress))
    assert f"aggregator 0 (on local) {words}" in said and "Resuming after step" in said
    harness.assert_matches(actual, harness.plain(assignment))


@pytest.mark.usefixtures("shared_trace")
def test_a_dead_rank_is_not_blamed_on_its_aggregator(tmp_path):
    pins = {"replicas": 2, "gradientExchange": "aggregator"}
    with pytest.raises(UserError, match=r"rank 1 .* was killed"):
        harness.train(job("faults:misbehaving", {"how": "die"}, training={"steps": 9}, **pins), tmp_path)


def test_powersgd_resumes_with_its_error(tmp_path):
    def run(name, steps, **pins):
        settings = {"gradientCompression": "powersgd", "compressionRank": 1, "checkpointEverySteps": 4}
        assignment = job("small_runs:plain", training={**settings, "steps": steps}, **pins)
        return harness.train(assignment, tmp_path / name).weights

    straight, fourth = run("straight", 6, replicas=2), "checkpoints/step-00000004"
    for name in ("resumed", "alone"):
        shutil.copytree(tmp_path / "straight" / fourth, tmp_path / name / fourth)
    resumed = run("resumed", 6, replicas=2)
    assert all(resumed[name].equal(weight) for name, weight in straight.items())

    # One replica compresses nothing, so its next step has the gradient and all of the error.
    saved, training = read_checkpoint(tmp_path / "straight" / fourth), small_runs.plain()
    model = training.model()
    model.load_state_dict({name: saved[f"model/{name}"] for name in straight})
    training.loss(model, training.dataset[:8]).backward()
    error, weight = saved["powersgd/0.weight/error"], model[0].weight
    momentum = 0.9 * saved["optimizer/0.weight/momentum_buffer"] + weight.grad + error
    assert error.norm() > 0.05 * weight.grad.norm()
    torch.testing.assert_close(run("alone", 5)["0.weight"], weight - 0.05 * momentum, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "pins"),
    [("cpu", {"stages": 2}), ("cpu", {"tensor": 2}), pytest.param("gpu", {}, marks=pytest.mark.gpu)],
    ids=str,
)
def test_powersgd_resumes_exactly_under_other_plans_too(device, pins, tmp_path):
    settings = {
        "gradientCompression": "powersgd",
        "compressionRank": 1,
        "checkpointEverySteps": 4,
        "steps": 6,
    }
    assignment = job("small_runs:plain", training=settings, device=device, replicas=2, **pins)
    straight = harness.train(assignment, tmp_path).weights
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000006")
    resumed = harness.train(assignment, tmp_path).weights
    assert all(resumed[name].equal(weight) for name, weight in straight.items())
