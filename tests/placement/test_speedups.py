"""The planner compiles only where that clearly pays, and uses streams only where they apply."""

import pytest

from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.placement import plan
from tests.placement.builders import cpus, gpus, job, transformer


def graph_of(kind="mul", traffic=10**8, compiles_safely=True):
    def op(index, kind, **costs):
        return Op(name=f"op{index}", kind=kind, inputs=[index - 1], needs_grad=True, timing=index, **costs)

    ops = [Op(name="x", kind="input")]
    for layer in range(2):
        ops.append(op(len(ops), "linear", parameters=[layer], flops=(0, traffic)))
        ops.append(op(len(ops), kind, bytes_moved=(0, traffic), cut_after=True))
    weights = [Parameter(name=f"weight{layer}", elements=16, size_bytes=64) for layer in range(2)]
    return Graph(fingerprint="f", ops=ops, parameters=weights, compiles_safely=compiles_safely)


def planned(graph, kind="cpu", stages=2, memory=None, free=2**34, **settings):
    spec = job(stages, kind=kind, stages=stages, schedule="1f1b")
    spec.training = spec.training.model_copy(update={"steps": 10**5, **settings})
    return plan(graph, cpus(2, memory=free, device_memory_bytes=memory) if kind == "cpu" else gpus(2), spec)


def test_a_long_job_of_elementwise_work_is_compiled_and_says_so():
    found = planned(graph_of())
    assert found.compiled and any("training.compile" in note for note in found.notes)


@pytest.mark.parametrize(("free", "more"), [(2**34, 2 * 2**30), (2**31, 0)])
def test_the_compilers_memory_is_requested_where_the_node_has_it(free, more):
    eager, compiled = (planned(graph_of(), free=free, compile=pin).pods for pin in (False, True))
    assert sum(pod.memory_bytes for pod in compiled) - sum(pod.memory_bytes for pod in eager) == more


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        (graph_of(), {"steps": 200}),
        (graph_of(), {"compile": False}),
        (graph_of(), {"stages": 1}),
        (graph_of(), {"memory": 2**30}),
        (graph_of(), {"free": 2**31}),
        (graph_of(), {"precision": "bf16"}),
        (graph_of(traffic=10**4), {"steps": 10**9}),
        (graph_of("conv2d"), {}),
        (graph_of(compiles_safely=False), {}),
    ],
)
def test_any_other_job_is_not(graph, settings):
    assert not planned(graph, **settings).compiled


def layers_of(*kinds, layers=4, traffic=10**9, distinct=False, **fields):
    """Each layer is a product and then these ops, which each read and write `traffic` / 2 bytes a sample."""
    ops = [Op(name="x", kind="input")]
    for layer in range(layers):
        for kind in ("linear", *kinds):
            ops.append(
                Op(
                    name=f"op{len(ops)}",
                    kind=kind,
                    inputs=[len(ops) - 1],
                    parameters=[layer] if kind == "linear" else [],
                    flops=(0, 10**12 * (kind == "linear")),
                    bytes_moved=(0, traffic),
                    backward_bytes_moved=(0, traffic),
                    output_bytes=(layer * distinct, traffic // 2),
                    needs_grad=True,
                )
            )
        ops[-1].cut_after = True
    weights = [Parameter(name=f"weight{layer}", elements=16, size_bytes=64) for layer in range(layers)]
    return Graph(fingerprint="f", ops=ops, parameters=weights, **{"compiles_safely": True, **fields})


def on_gpus(graph, steps=10**5, devices=2, **pins):
    spec = job(devices, **pins)
    spec.training = spec.training.model_copy(update={"steps": steps})
    return plan(graph, gpus(devices), spec)


@pytest.mark.parametrize(
    "pins",
    [{"devices": 1}, {"stages": 2}, {"stages": 2, "recompute": True}, {"replicas": 2, "sharded": False}],
)
def test_a_long_gpu_job_is_compiled_with_the_eager_times_and_memory(pins):
    long, short = (on_gpus(layers_of("silu", "mul", "add"), steps, **pins) for steps in (10**5, 100))
    assert long.compiled and not short.compiled
    assert (long.step_seconds, long.stages) == (short.step_seconds, short.stages)


@pytest.mark.parametrize(
    ("graph", "pins"),
    [
        (layers_of("gelu"), {}),
        (layers_of("silu", "some_fused_op", "add"), {}),
        (layers_of("silu", "mul", traffic=10**4), {}),
        (layers_of("silu", "mul", compiles_safely=False), {}),
        (layers_of("silu", "mul", whole_reason="it branches"), {}),
        (layers_of("silu", "mul"), {"devices": 1, "streams": True}),
        (layers_of("silu", "mul"), {"replicas": 2, "sharded": True}),
    ],
)
def test_a_gpu_job_with_nothing_to_fuse_or_no_safe_fallback_is_not(graph, pins):
    assert not on_gpus(graph, 10**9, **pins).compiled


def test_equal_layers_cost_one_compilation():
    equal, distinct = (layers_of("mul", "add", layers=40, distinct=d) for d in (False, True))
    shortest = next(2**power for power in range(30) if on_gpus(equal, 2**power, devices=1).compiled)
    assert not on_gpus(distinct, 2 * shortest, devices=1).compiled
    assert on_gpus(distinct, 16 * shortest, devices=1).compiled


def test_a_pin_compiles_whatever_it_costs():
    assert planned(graph_of(compiles_safely=False), "gpu", steps=1, compile=True).compiled


def test_streams_are_opt_in_and_say_why_they_do_not_apply():
    assert not plan(graph_of(), gpus(1), job(1)).streams
    assert plan(graph_of(), gpus(1), job(1, streams=True)).streams
    for found, cause in (
        (plan(graph_of(), cpus(1), job(1, kind="cpu", streams=True)), "CPU devices"),
        (plan(graph_of(), gpus(1), job(1, streams=True, recompute=True)), "recomputed"),
        (plan(transformer(), gpus(2), job(2, streams=True, stages=2, schedule="zero-bubble")), "zero-bubble"),
    ):
        assert not found.streams and any("streams" in note and cause in note for note in found.notes)
