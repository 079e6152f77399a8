"""What a step on GPUs holds and sends: one bf16 copy of the weights, and one set of gradients."""

import pytest

from tests.runtime import harness
from tests.runtime.harness import job

BF16 = {"precision": "bf16", "steps": 5}
slow = pytest.mark.slow


def sent(result, collective):
    """Bytes by dtype, of all ranks in the third step."""
    totals = result.events.where(step=2).sent_bytes()
    return {
        dtype.removeprefix("torch."): size for (name, dtype), size in totals.items() if collective in name
    }


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("llama", {"microbatches": 2, "recompute": True}),
        ("llama", {"replicas": 2, "microbatches": 2, "sharded": True}),
        ("llama", {"stages": 2, "replicas": 2, "microbatches": 2, "sharded": True}),
        ("gpt2", {"stages": 2, "microbatches": 4, "schedule": "zero-bubble"}),
        ("gpt2", {"tensor": 2, "replicas": 2, "microbatches": 2}),
        pytest.param("llama", {"replicas": 2, "microbatches": 2}, marks=slow),
        pytest.param("gpt2", {"stages": 2, "replicas": 2, "schedule": "interleaved"}, marks=slow),
        pytest.param("gpt2", {"tensor": 2, "replicas": 2, "sharded": True, "recompute": True}, marks=slow),
        *(
            pytest.param(family, pins, marks=slow)
            for family in ("t5", "vit", "mixtral", "bert", "lstm")
            for pins in ({"replicas": 2, "sharded": True}, {"stages": 2, "microbatches": 2})
        ),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_a_plan_in_bf16_is_as_close_to_fp32_as_plain_autocast_is(family, pins, tmp_path):
    assignment = job(f"zoo:{family}", training=BF16, device="gpu", **pins)
    actual, exact = (
        harness.train(assignment, tmp_path),
        job(f"zoo:{family}", training={"steps": 5}, device="gpu"),
    )
    exact = harness.plain(exact)
    own_error = harness.update_error(harness.plain(assignment), exact)
    assert own_error / 10 < harness.update_error(actual, exact) < 1.5 * own_error
    if actual.events is not None and pins.get("sharded") and family == "llama":
        gathered = sent(actual, "all_gather")
        assert gathered["bfloat16"] > 1.5 * gathered["float32"]  # The embedding is read in fp32.
        assert sent(actual, "reduce_scatter").keys() == {"float32"}


@pytest.mark.gpu
def test_a_value_that_is_only_read_in_bf16_crosses_a_cut_in_bf16(tmp_path):
    assignment = job("gpu_habits:islands", training=BF16, device="gpu", stages=2, microbatches=2)
    ops = harness.graph_of(assignment).ops
    before_the_head = next(at for at, op in enumerate(ops) if op.module == "head")
    actual = harness.train(assignment, tmp_path, harness.cut_at(harness.plan_of(assignment), before_the_head))
    harness.assert_matches(actual, harness.plain(assignment), tolerance=0.02)
    if actual.events is not None:
        assert sent(actual, "send")["bfloat16"] == 2 * 8 * 32 * 2  # there and back, of the fp32 sum


@pytest.mark.gpu
@pytest.mark.parametrize("pins", [{"stages": 2}, pytest.param({"replicas": 2}, marks=slow)], ids=str)
def test_dtypes_that_nccl_lacks(pins, tmp_path):
    assignment = job("gpu_habits:short_integers", training={"steps": 5}, device="gpu", **pins)
    plan = harness.plan_of(assignment)
    if "stages" in pins:
        plan = harness.cut_at(plan, [op.kind for op in harness.graph_of(assignment).ops].index("tanh"))
    harness.check(assignment, tmp_path, plan)


@pytest.mark.parametrize(
    ("skips", "pins"), [(False, {}), (True, {}), (False, {"stages": 2, "schedule": "1f1b"})], ids=str
)
def test_micro_batches_add_their_gradients_up_in_ddps_buckets(skips, pins, tmp_path):
    assignment = job(
        "gpu_habits:watched_gradients",
        {"skips": skips},
        training={"steps": 5},
        replicas=2,
        microbatches=2,
        **pins,
    )
    actual, expected = harness.train(assignment, tmp_path), harness.plain(assignment)
    assert harness.update_error(actual, expected) < harness.TOLERANCE
    assert expected.weights["head.outside_buckets"] == 5
    assert actual.weights["head.outside_buckets"] == 0
