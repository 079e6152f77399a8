"""Which placer a plan comes from, and that pins hold under each."""

import logging

import pytest
from safetensors.numpy import save

from autostage.api.errors import UserError
from autostage.placement import plan
from autostage.placement.placers.learned import policy
from autostage.placement.planner import CUT_SHORT
from tests.placement.builders import GIB, cpus, gpus, job, node, towers, transformer

MIXED = gpus(node("fast", 2), node("slow", 2, "Tesla-V100-SXM2-32GB"))
WEIGHTS = policy.SHIPPED.read_bytes()


def test_towers_go_side_by_side_and_the_plan_names_the_winner():
    plans = {
        placer: plan(towers(), gpus(2), job(2, batch=4, size=4, placer=placer))
        for placer in ("dp", "learned", "auto")
    }
    assert [one.placer for one in plans.values()] == ["dp", "learned", "learned"]
    assert [one.branched for one in plans.values()] == [False, True, True]
    assert plans["auto"].step_seconds < 0.65 * plans["dp"].step_seconds
    assert max(len(chunk.sources) for chunk in plans["auto"].chunks) > 1
    assert plan(towers(), gpus(2), job(2, batch=4, size=4)) == plans["auto"]


@pytest.mark.parametrize(
    ("topology", "devices", "pins"),
    [
        (MIXED, (2, 4), {}),
        (MIXED, 4, {"stages": 4, "microbatches": 4, "schedule": "gpipe"}),
        (gpus(4), 4, {"stages": 2, "tensor": 2, "recompute": True}),
        (gpus(2, 2), 4, {"replicas": 2, "schedule": "interleaved"}),
        (cpus(3), 3, {"stages": 3, "schedule": "zero-bubble"}),
    ],
)
def test_pins_hold_under_the_learned_placer_and_auto_is_no_slower_than_dp(topology, devices, pins):
    graph = transformer(layers=3, width=1024)
    dp, learned, auto = (
        plan(graph, topology, job(devices, 16, topology.device_type, placer=placer, **pins))
        for placer in ("dp", "learned", "auto")
    )
    settings = {**dict(learned), "stages": len(learned.stages), "recompute": learned.stages[0].recompute}
    assert learned.placer == "learned"
    assert {name: settings[name] for name in pins} == pins
    assert all(stage.parameters for stage in learned.stages)
    assert learned.lower_bound_seconds <= learned.step_seconds
    assert auto.step_seconds <= dp.step_seconds


def test_a_learned_plan_fits_where_the_model_needs_all_the_devices():
    topology = gpus(node("a", 3, device_memory_bytes=6 * GIB))
    chosen = plan(towers(saved_bytes=GIB // 2), topology, job((1, 3), 4, placer="learned", recompute=False))
    assert (chosen.placer, chosen.devices) == ("learned", 3)
    assert max(stage.peak_memory_bytes for stage in chosen.stages) <= 6 * GIB * 0.93 - GIB


@pytest.mark.parametrize(
    ("graph", "devices", "cause"),
    [
        (towers(), 1, "needs 2 to 32 stages"),
        (towers(whole_reason="it branches on values"), 2, "cannot be split"),
    ],
)
def test_a_note_says_why_there_is_no_learned_plan(graph, devices, cause):
    chosen = plan(graph, gpus(2), job(devices, placer="learned"))
    assert (chosen.placer, chosen.branched) == ("dp", False)
    assert any(cause in note for note in chosen.notes)


def test_an_elastic_job_starts_on_the_one_free_device():
    chosen = plan(towers(), gpus(1), job((1, 4), placer="learned"))
    assert (chosen.placer, chosen.devices) == ("dp", 1)
    assert any("needs 2 to 32 stages" in note for note in chosen.notes)


@pytest.mark.parametrize("placer", ["auto", "learned"])
@pytest.mark.parametrize("pins", [{"stages": 3}, {}])
def test_the_least_devices_hold_even_where_one_would_be_far_faster(placer, pins):
    graph = towers(3, 1)
    for op in graph.ops:
        op.output_bytes = (0, 2**24)
        op.flops = op.backward_flops = (0, 10**6 if op.parameters else 0)
    chosen = plan(graph, gpus(2, 1), job(3, 8, placer=placer, **pins))
    assert (chosen.devices, len(chosen.stages)) == (3, pins.get("stages", len(chosen.stages)))


def test_under_auto_a_pinned_schedule_is_followed():
    assert plan(towers(), gpus(2), job(2, batch=4, size=4, schedule="1f1b")).placer == "dp"


@pytest.mark.parametrize(("pin", "value"), [("sharded", True), ("shards", 2), ("shardLevel", "weights")])
def test_sharding_is_refused(pin, value):
    with pytest.raises(UserError, match=rf"remove parallelism\.{pin},"):
        plan(towers(), gpus(4), job(4, placer="learned", **{pin: value}))


def test_out_of_time_there_is_still_a_learned_plan():
    chosen = plan(towers(), gpus(2), job(2, placer="learned"), time_limit_seconds=0)
    assert chosen.placer == "learned"
    assert CUT_SHORT in chosen.notes


@pytest.mark.parametrize("placer", ["auto", "learned"])
@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        WEIGHTS[:-100],
        WEIGHTS[:-1] + bytes([WEIGHTS[-1] ^ 1]),
        save({}),
        save({}, {"autostage": "[]"}),
    ],
    ids=["missing", "empty", "cut short", "one bit", "foreign", "odd header"],
)
def test_bad_weights_fall_back_with_a_warning(content, placer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(policy, "SHIPPED", tmp_path / "policy.safetensors")
    if content is not None:
        policy.SHIPPED.write_bytes(content)
    chosen = plan(towers(), gpus(2), job(2, stages=2, placer=placer))
    assert chosen.placer == "dp"
    assert (
        [(logging.WARNING, note) for note in chosen.notes if "policy.safetensors" in note]
        == [(record.levelno, record.message) for record in caplog.records]
        != []
    )
