"""The ladder of recomputation, on a decoder whose ops save what torch's do."""

from itertools import pairwise

import numpy as np
import pytest

from autostage.api.dims import ParallelDims
from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.api.errors import UserError
from autostage.placement import plan
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig, RecomputePins
from autostage.placement.costs.chain import Chain
from tests.placement.builders import GIB, gpus, job, node

WIDTH = 2048


def decoder(layers=16, tokens=4096):
    ops, parameters = [Op(name="tokens", kind="input", output_bytes=(0, 8 * tokens))], []
    row = 4 * tokens * WIDTH

    def add(module, kind, inputs, output, saved, weights=0, flops=0):
        if weights:
            parameters.append(Parameter(name=f"w{len(ops)}", elements=weights, size_bytes=4 * weights))
        flops = flops or (2 * tokens * weights if kind in ("linear", "head_loss") else output // 4)
        amounts = {"flops": flops, "backward_flops": 2 * flops, "output_bytes": output, "saved_bytes": saved}
        ops.append(
            Op(
                name=f"op{len(ops)}",
                kind=kind,
                module=module,
                inputs=inputs,
                parameters=[len(parameters) - 1] * bool(weights),
                bytes_moved=(0, 2 * output),
                needs_grad=True,
                cut_after=True,
                **{name: (0, amount) for name, amount in amounts.items()},
            )
        )
        return len(ops) - 1

    hidden = add("embed", "embedding", [0], row, 8 * tokens, 1000 * WIDTH)
    for name in (f"layers.{layer}" for layer in range(layers)):
        normed = add(name, "rms_norm", [hidden], row, row, WIDTH)
        qkv = add(name, "linear", [normed], 3 * row, row, 3 * WIDTH**2)
        attended = add(name, "scaled_dot_product_attention", [qkv], row, 4 * row, flops=2 * tokens**2 * WIDTH)
        hidden = add(name, "add", [hidden, add(name, "linear", [attended], row, 0, WIDTH**2)], row, 0)
        normed = add(name, "rms_norm", [hidden], row, row, WIDTH)
        active = add(
            name, "gelu", [add(name, "linear", [normed], 4 * row, row, 4 * WIDTH**2)], 4 * row, 4 * row
        )
        hidden = add(name, "add", [hidden, add(name, "linear", [active], row, 4 * row, 4 * WIDTH**2)], row, 0)
    add(
        "head",
        "head_loss",
        [add("norm", "rms_norm", [hidden], row, row, WIDTH), 0],
        4 * tokens,
        row,
        1000 * WIDTH,
    )
    return Graph(fingerprint="decoder", ops=ops, parameters=parameters, fused=True)


def ladder_of(graph, *pins):
    config = ParallelConfig(ParallelDims(), 1, 1, "1f1b", False, None, recompute_pins=RecomputePins(*pins))
    return Chain(graph, OpSharing()).ladder(config)


def kinds(graph, again):
    return {op.kind for op, runs in zip(graph.ops, again, strict=True) if runs}


def test_each_rung_includes_the_one_below_and_keeps_less():
    ladder = ladder_of(decoder())
    assert len(ladder.rungs) > 10 and not ladder.again(0).any()
    for low, high in pairwise(ladder.rungs):
        assert (ladder.again(low) <= ladder.again(high)).all()
        assert ladder.kept_bytes(low, 1) > ladder.kept_bytes(high, 1)


def test_elementwise_ops_come_first_long_attention_last_and_the_fused_loss_never():
    graph = decoder(tokens=65536)
    ladder = ladder_of(graph)
    firsts = {}
    for rung in ladder.rungs:
        firsts = dict.fromkeys(kinds(graph, ladder.again(rung)), rung) | firsts
    assert firsts["gelu"] == firsts["rms_norm"] < firsts["linear"] < firsts["scaled_dot_product_attention"]
    assert "head_loss" not in firsts


@pytest.mark.parametrize(
    ("ops", "rows"), [("elementwise", 1 + 3 + 1 + 1 + 4), ("non-attention", 2), ("all", 1)]
)
def test_a_layer_keeps_its_input_and_the_results_of_its_kept_ops(ops, rows):
    few, many = (ladder_of(decoder(layers), ops).kept_bytes(1, 1) for layers in (4, 5))
    assert many - few == rows * 4 * 4096 * WIDTH


def test_a_layers_last_product_is_not_run_again():
    graph = decoder()
    again = ladder_of(graph).again(1)
    products = [index for index, op in enumerate(graph.ops) if op.kind == "linear"]
    assert again[products].tolist() == [True, True, True, False] * 16


def test_every_part_of_the_model_gets_its_share_of_a_rung():
    graph = decoder(layers=64)
    ladder, flops = ladder_of(graph), np.array([op.flops[1] for op in graph.ops])
    for rung in ladder.rungs:
        quarters = [part.sum() for part in np.array_split(flops * ladder.again(rung), 4)]
        assert max(quarters) - min(quarters) < 0.2 * flops.sum() / 4


@pytest.mark.parametrize("stages", [1, 3])
def test_a_stage_takes_the_lowest_rung_that_fits_and_its_plan_costs_the_same_again(stages):
    graph, topology = (
        decoder(),
        gpus(node("a", stages, device_memory_bytes=(20 if stages == 1 else 12) * GIB)),
    )
    pins = {"stages": stages, "schedule": "1f1b", "offload": False}
    found = plan(graph, topology, job(stages, 8, size=1, **pins))
    split = Problem(graph, topology, "fp32").split_of(found)
    assert split.fits and split.step_seconds == pytest.approx(found.step_seconds)
    assert 0 < split.recompute[0] < 1 and found.chunks[0].kept_ops
    rungs = split.candidate.chain.rungs(split.candidate.config)
    for stage, rung in enumerate(split.recompute):
        for lower in rungs[: rungs.index(rung)]:
            assert not Split(split.candidate, split.positions, [lower] * stages).fits_devices[stage]
    everything = plan(graph, topology, job(stages, 8, size=1, recompute=True, **pins))
    assert found.step_seconds < 0.95 * everything.step_seconds


def test_the_pins_choose_the_ops_and_the_layers():
    graph, topology = decoder(), gpus(1)
    found = plan(graph, topology, job(1, 2, recomputeOps="elementwise", recomputeLayers=0.25))
    (chunk,) = found.chunks
    borders = pairwise([0, *chunk.segment_starts, chunk.stop])
    again = [
        graph.ops[index]
        for start, stop in borders
        for index in range(start, stop)
        if start not in chunk.plain_segments and index not in chunk.kept_ops
    ]
    assert {op.kind for op in again} == {"rms_norm", "gelu", "add"}
    assert {op.module for op in again} - {"norm"} == {f"layers.{layer}" for layer in (0, 4, 8, 12)}
    assert Problem(graph, topology, "fp32").split_of(found).step_seconds == pytest.approx(found.step_seconds)


def test_a_model_without_a_graph_cannot_choose_ops():
    graph = decoder(2).model_copy(update={"whole_reason": "train.py:3 reads a value", "fused": False})
    with pytest.raises(
        UserError, match=r"recomputeOps needs a graph, but train\.py:3.*parallelism\.recompute in"
    ):
        plan(graph, gpus(1), job(1, 2, recomputeOps="elementwise"))
    assert plan(graph, gpus(1), job(1, 2, recomputeOps="all")).stages[0].recompute
