"""Both exchanges give plain attention's result and gradients, for shapes and masks that few models have."""

from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from autostage.runtime.capture.export.mask_recipes import tile_of
from autostage.runtime.parallel.context import blocks
from autostage.runtime.parallel.context.all_to_all import attend_by_heads
from autostage.runtime.parallel.context.blocks import TiledMask, blocks_of
from autostage.runtime.parallel.context.call import AttentionCall
from autostage.runtime.parallel.context.ring import attend_by_ring
from autostage.runtime.parallel.tokens.group import TokenGroup
from autostage.runtime.parallel.tokens.parts import TokenSplit, context_spans
from tests import gpus

RANKS, CPU = 3, torch.device("cpu")
LENGTHS = [(12, 12), (13, 13), (2, 2), (7, 11), (11, 4)]
"""Of the queries and of the keys."""


def masks(queries, keys):
    shown = torch.rand(2, 1, queries, keys) < 0.4
    shown[:, :, 0] = False
    lowest = torch.zeros(shown.shape).masked_fill(~shown, -1e9)
    return {"none": None, "causal": None, "random": shown, "lowest": lowest, "bias": torch.randn(6, 1, keys)}


def _group(process_group):
    clock = SimpleNamespace(doing=lambda _: nullcontext())
    place = {"dims": SimpleNamespace(context=RANKS), "context_rank": dist.get_rank()}
    return TokenGroup(SimpleNamespace(context_group=process_group, clock=clock, **place), is_context=True)


def _divided(attend, group, operands, mask, is_causal, dropout=0.0):
    """Returns this rank's part of the result, and the split of the queries."""
    zigzag = attend is attend_by_ring
    splits = [TokenSplit(2, 1, 1, context_spans(each.shape[2], RANKS, zigzag)) for each in operands]
    own = map(group.own, operands, splits)
    return attend(group, AttentionCall(*own, mask, dropout, is_causal, None, True, *splits[:2])), splits[0]


def _compare_with_plain_attention(device, dtype):
    blocks.TILE_TOKENS = 2
    group = _group(dist.new_group(backend="gloo") if device == "cpu" else dist.group.WORLD)
    torch.manual_seed(0)
    for (queries, keys), attend in product(LENGTHS, (attend_by_ring, attend_by_heads)):
        for name, mask in masks(queries, keys).items():
            shapes = (2, 6, queries, 8), (2, 2, keys, 8), (2, 2, keys, 4 if name == "bias" else 8)
            whole = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
            weights = torch.randn(*shapes[0][:3], shapes[2][3])
            with sdpa_kernel(SDPBackend.MATH):
                expected = F.scaled_dot_product_attention(
                    *whole, mask, is_causal=name == "causal", enable_gqa=True
                )
            if name == "lowest":  # No kernel's gradient is true for a query that sees nothing.
                weights *= (mask == 0).any(-1, True)
            moved = [each.detach().to(device, dtype).requires_grad_() for each in whole]
            if mask is not None:
                mask = mask.to(device, dtype if mask.is_floating_point() else None)
            actual, split = _divided(attend, group, moved, mask, name == "causal")
            (actual * group.own(weights.to(device), split)).sum().backward()
            found = [group.gather(actual.detach(), split), *(group.summed(each.grad) for each in moved)]
            wanted = [expected, *torch.autograd.grad((expected * weights).sum(), whole)]
            limit, where = (
                1e-4 if dtype == torch.float32 else 0.05,
                f"{attend.__name__} {name} {queries} {keys}",
            )
            for one, other in zip(found, wanted, strict=True):
                assert (one.cpu() - other).norm() <= limit * other.norm() + 1e-5, where
    _check_dropout(group, device)


def _check_dropout(group, device):
    """The result is linear in the values, so its sum is their product with their gradient, drops and all."""
    operands = [torch.randn(2, 3, 12, 8).to(device).requires_grad_() for _ in range(3)]
    result, _ = _divided(attend_by_ring, group, operands, None, True, dropout=0.5)
    result.sum().backward()
    values = operands[2]
    torch.testing.assert_close(group.summed((values * values.grad).sum()), group.summed(result.sum()))
    assert not torch.allclose(result, _divided(attend_by_ring, group, operands, None, True)[0])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), ("cuda", torch.float32), ("cuda", torch.bfloat16)], ids=str
)
def test_an_exchange_gives_plain_attention(device, dtype):
    gpus.need(RANKS)
    gpus.call_on_ranks(RANKS, _compare_with_plain_attention, device, dtype)


def _pairs(length, ranks, rank, mask):
    spans = context_spans(length, ranks, zigzag=True)
    own = [block for keys in spans for block in blocks_of(spans[rank], keys, mask is None, mask, CPU)]
    sizes = [
        (b.queries.stop - b.queries.start) * (b.keys.stop - b.keys.start) / (1 + b.is_causal) for b in own
    ]
    return sum(sizes), own


def test_a_causal_ring_gives_each_rank_equal_work_and_needs_no_mask():
    for rank in range(4):
        pairs, own = _pairs(64, 4, rank, None)
        assert (pairs, len(own)) == (64 * 64 / 2 / 4, 4)
        assert not any(block.mask for block in own)


def test_a_ring_skips_what_a_window_hides_and_builds_only_tiles():
    length = 2**17
    everything = torch.ones((), dtype=torch.bool).expand(length, length)
    pairs, own = _pairs(length, 4, 1, TiledMask(partial(tile_of, everything), reach=4096))
    assert pairs == 2 * 4096 * length / 4
    assert {block.mask().shape for block in own} == {(4096, 4096)}


@pytest.mark.parametrize("additive", [False, True])
def test_a_ring_applies_both_a_mask_and_causality(additive, monkeypatch):
    monkeypatch.setattr(blocks, "TILE_TOKENS", 3)
    operands, split = torch.randn(3, 2, 2, 7, 8), TokenSplit(2, 1, 1, ((range(7),),))
    shown = (torch.arange(7) < torch.tensor([[7], [4]]))[:, None, None]
    mask = torch.zeros(shown.shape).masked_fill(~shown, -1e9) if additive else shown
    call = AttentionCall(*operands, mask, 0.0, True, None, False, split, split)
    torch.testing.assert_close(
        attend_by_ring(SimpleNamespace(size=1, index=0), call),
        F.scaled_dot_product_attention(*operands, mask, is_causal=True),
    )
