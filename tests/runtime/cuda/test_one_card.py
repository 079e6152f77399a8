"""What one card can show of the techniques for large models. Offload and compiling have their own files."""

import pytest
import torch

from benchmarks.gpu import kernels
from tests import gpus
from tests.runtime import harness
from tests.runtime.harness import job

_FUSED = {"fuse": True, "steps": 5}
_ELEMENTWISE = {"recompute": True, "recomputeOps": "elementwise"}


def assert_close(pair, tolerance, case):
    """Against fp64, which takes none of the kernels in question."""
    for actual, expected in zip(pair.ours(), pair.plain(torch.float64), strict=True):
        assert actual.shape == expected.shape
        assert (actual.double() - expected).norm() <= tolerance * expected.norm(), case


@gpus.in_process
def test_the_experts_grouped_products_match_a_loop():
    torch.manual_seed(0)
    for case in [
        ([40, 0, 7, 129, 0], 64, 48, False),
        ([0, 33, 1, 64], 64, 48, True),
        ([16, 5, 11], 30, 18, False),  # too narrow for the kernel's alignment
    ]:
        torch.full((2**18,), torch.nan, device="cuda")  # An unwritten gradient would get this memory.
        assert_close(kernels.expert_products(*case), 0.01, case)


@gpus.in_process
def test_the_rings_kernels_match_plain_attention():
    torch.manual_seed(0)
    for borders, heads, dtype, window in [
        ((0, 64, 128, 192), (4, 2), torch.bfloat16, None),
        ((0, 37, 38, 101), (4, 4), torch.bfloat16, None),
        ((0, 37, 70, 101), (4, 2), torch.bfloat16, 20),
        ((0, 37, 70, 101), (4, 1), torch.float32, None),
        ((0, 37, 70, 101), (2, 2), torch.float32, 20),
    ]:
        tolerance = 0.02 if dtype == torch.bfloat16 else 1e-4
        pair = kernels.ring_attention(borders, heads, 32, dtype, window)
        assert_close(pair, tolerance, (borders, heads, dtype, window))


@pytest.mark.gpu
def test_the_fused_loss_with_recomputation_by_op_and_offload_matches_plain_pytorch(tmp_path):
    assignment = job("zoo:llama", training=_FUSED, device="gpu", microbatches=2, offload=True, **_ELEMENTWISE)
    plan = harness.plan_of(assignment)
    assert "head_loss" in {op.kind for op in harness.graph_of(assignment).ops}
    assert plan.offload and plan.stages[0].recompute and plan.chunks[0].kept_ops
    harness.check(assignment, tmp_path, plan)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "pins"), [("llama", _ELEMENTWISE), ("mixtral", {"recompute": False})], ids=["llama", "mixtral"]
)
def test_fused_ops_in_bf16_are_as_close_to_fp32_as_plain_autocast_is(family, pins, tmp_path):
    assignment = job(f"zoo:{family}", training=_FUSED | {"precision": "bf16"}, device="gpu", **pins)
    exact = harness.plain(job(f"zoo:{family}", training=_FUSED, device="gpu"))
    own_error = harness.update_error(harness.plain(assignment), exact)
    assert harness.update_error(harness.train(assignment, tmp_path), exact) < 2 * own_error
