"""What the planner chooses when it has the choice."""

import pytest

from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.placement import plan
from tests.placement.builders import A100, GIB, cpus, gpus, job, node, transformer

SMALL = transformer()
LARGE = transformer(layers=24, width=4096, tokens=1024)
"""12 GiB of weights, so 48 GiB with gradients and AdamW's state."""
H100 = "NVIDIA-H100-80GB-HBM3"


@pytest.mark.parametrize(("topology", "kind"), [(cpus(2), "cpu"), (gpus(2), "gpu")])
def test_a_small_model_trains_data_parallel_in_one_pass(topology, kind):
    found = plan(SMALL, topology, job(2, 64, kind))
    assert (len(found.stages), found.replicas, found.sharded, found.stages[0].recompute) == (
        1,
        2,
        False,
        False,
    )
    assert found.stages[0].actions == ["0F0", "0B0"]


def test_a_slow_network_makes_a_pipeline_faster_than_replicas():
    assert len(plan(LARGE, gpus(1, 1), job(2, 16)).stages) == 2
    assert len(plan(LARGE, gpus(2), job(2, 16)).stages) == 1


def test_extra_devices_are_taken_only_if_they_help():
    assert plan(transformer(width=16, tokens=4), gpus(8), job((1, 8))).devices == 1
    assert plan(transformer(width=16, tokens=4), gpus(8), job((3, 8))).devices in (3, 4)
    assert plan(LARGE, gpus(8), job((1, 8), 64)).devices == 8
    assert plan(LARGE, gpus(4), job((1, 8), 64)).devices == 4


def test_a_heavy_head_leaves_the_last_stage_fewer_blocks():
    graph = transformer(layers=12, vocabulary=16000, tied=True)
    found = plan(graph, cpus(2), job(2, kind="cpu", stages=2, schedule="1f1b"))
    first, last = found.stages
    assert first.busy_seconds == pytest.approx(last.busy_seconds, rel=0.1)
    assert first.layers.startswith("embed to blocks.") and last.layers.endswith(" to head")
    assert int(graph.ops[found.chunks[1].start].module.split(".")[1]) >= 9
    assert first.parameters + last.parameters == sum(p.elements for p in graph.parameters) + 16000 * 256


def test_a_faster_gpu_gets_more_of_the_model():
    found = plan(LARGE, gpus(node("slow", 1, A100), node("fast", 1, H100)), job(2, 64, stages=2))
    parameters = {stage.nodes[0]: stage.parameters for stage in found.stages}
    assert parameters["fast"] > 2.5 * parameters["slow"]


def test_the_faster_kind_is_preferred_unless_only_the_slower_has_the_memory():
    topology = gpus(node("roomy", 1, A100), node("fast", 1, "NVIDIA-GeForce-RTX-4090"))
    assert plan(transformer(width=1024), topology, job(1)).pods[0].node == "fast"
    assert plan(LARGE, topology, job(1)).pods[0].node == "roomy"


def test_memory_is_saved_by_accumulating_then_by_recomputing():
    def on(gib, **pins):
        found = plan(
            transformer(layers=64, tokens=4096),
            gpus(node("a", 1, device_memory_bytes=gib * GIB)),
            job(1, 8, **pins),
        )
        assert found.stages[0].peak_memory_bytes < (gib - 1) * GIB
        return found.microbatches, found.stages[0].recompute

    assert on(80) == (1, False)
    assert on(10) == (4, False)
    assert on(10, microbatches=1) == (1, True)


def test_only_the_stages_that_are_short_of_memory_recompute():
    graph = transformer(layers=64, width=1024, tokens=1024)
    topology = gpus(node("a", 4, device_memory_bytes=6 * GIB))
    found = plan(graph, topology, job(4, 64, stages=4, microbatches=32, schedule="1f1b"))
    assert found.stages[0].recompute and not found.stages[-1].recompute


def test_a_model_that_cannot_be_split_is_sharded_to_fit():
    op = Op(name="model", kind="module", parameters=list(range(40)), flops=(0, 10**12))
    weights = [Parameter(name=f"layers.{i}.weight", elements=GIB // 4, size_bytes=GIB) for i in range(40)]
    graph = Graph(
        fingerprint="whole", ops=[op], parameters=weights, whole_reason="train.py:7 branches on data"
    )
    found = plan(graph, gpus(4), job(4))
    assert (found.replicas, found.sharded) == (4, True)
    assert 40 * GIB < found.stages[0].peak_memory_bytes < 55 * GIB
    assert "train.py:7 branches on data" in found.notes[0]


def test_a_job_takes_the_one_node_that_fits_most_tightly():
    assert {pod.node for pod in plan(SMALL, gpus(8, 2, 4, 2), job(4, stages=2)).pods} == {"node-2"}


def test_a_stage_stays_on_one_node_where_it_can():
    found = plan(SMALL, gpus(3, 3, 1), job(4, stages=2, replicas=2))
    assert [stage.nodes for stage in found.stages] == [["node-0"], ["node-1"]]


def test_ranks_spread_out_when_one_node_lacks_the_host_memory():
    spec = job(2, kind="cpu", stages=2)
    assert len({pod.node for pod in plan(SMALL, cpus(2, 2), spec).pods}) == 1
    assert len({pod.node for pod in plan(SMALL, cpus(2, 2, memory=700 * 2**20), spec).pods}) == 2


def test_ranks_that_share_a_core_are_slower():
    spec = job(2, kind="cpu", stages=2, microbatches=4, schedule="1f1b")
    shared, whole = (plan(SMALL, cpus(2, cores_per_device=cores), spec).step_seconds for cores in (0.5, 1))
    assert shared == pytest.approx(2 * whole, rel=0.1)


def test_a_frozen_backbone_is_still_balanced():
    graph = transformer(layers=12)
    for parameter in graph.parameters[:-2]:
        parameter.trainable = False
    first, last = plan(graph, cpus(2), job(2, kind="cpu", stages=2)).stages
    assert first.busy_seconds == pytest.approx(last.busy_seconds, rel=0.2)


def test_a_baked_in_batch_size_binds_only_plans_that_run_the_graph():
    graph = transformer(fixed_micro_batch_size=2)
    assert plan(graph, gpus(2), job(2, stages=2)).micro_batch_size == 2
    assert plan(graph, gpus(2), job(2, replicas=2)).micro_batch_size == 16


@pytest.mark.parametrize(
    ("product", "note"),
    [
        (A100, None),
        ("Tesla-V100-SXM2-16GB", None),
        (
            "NVIDIA-Z9000",
            "NVIDIA-Z9000 is not in the catalogue, so it is costed as the T4; its memory is taken as 15 GiB",
        ),
        (None, "no product label"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "1/7 of the whole; its memory is taken as 5 GiB"),
        ("Tesla-T4-SHARED", "is shared"),
    ],
)
def test_a_guessed_gpu_gets_one_note(product, note):
    notes = plan(SMALL, gpus(node("a", 1, product), node("b", 1, product)), job(2)).notes
    assert [note in text for text in notes if "fp32" not in text] == ([True] if note else [])


@pytest.mark.parametrize(
    ("product", "precision", "gain"), [(H100, "fp32", 15), (H100, "bf16", None), ("Tesla-T4", "fp32", None)]
)
def test_a_plan_in_fp32_says_how_much_faster_its_card_is_in_bf16(product, precision, gain):
    spec = job(1)
    spec.training.precision = precision
    notes = [note for note in plan(SMALL, gpus(node("a", 1, product)), spec).notes if "fp32" in note]
    assert [f"{gain} times as fast" in note for note in notes] == ([True] if gain else [])


def test_a_thousand_mixed_nodes():
    topology = gpus(*(node(f"n{i}", i % 8 + 1, [A100, H100, "NVIDIA-L4"][i % 3]) for i in range(1000)))
    found = plan(LARGE, topology, job(16, 256))
    products = {entry.name: entry.product for entry in topology.nodes}
    assert [products[name] for name in {pod.node for pod in found.pods}] == [H100, H100]


@pytest.mark.slow
def test_a_very_long_pipeline_on_mixed_gpus_is_balanced():
    topology = gpus(*(node(f"n{i}", 8, [A100, H100][i % 2]) for i in range(8)))
    found = plan(
        transformer(layers=640, width=2048, tokens=1024),
        topology,
        job(64, 64, size=1, stages=64, schedule="1f1b"),
    )
    busy = [stage.busy_seconds for stage in found.stages]
    # Half of this step fills and drains the pipeline, which is quicker with a little more on the fast GPUs.
    assert max(busy) < 1.35 * sum(busy) / len(busy)


def test_pinned_stages_all_get_weights_however_small_the_model():
    found = plan(
        transformer(width=8, vocabulary=10, tokens=4, tied=True), cpus(3), job(3, kind="cpu", stages=3)
    )
    assert all(stage.parameters for stage in found.stages)
