"""The fused experts against a sum over all experts, alone and divided between ranks, under any routing."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from autostage.runtime.capture.kernels.experts import routed_experts
from autostage.runtime.parallel.experts.all_to_all import AllToAllDispatcher
from autostage.runtime.timing.clock import ActivityClock
from tests import gpus
from tests.stand_in import events

pytestmark = pytest.mark.gpu
RANKS, EXPERTS, WIDTH = 3, 6, 16
SWIGLU = (
    ("chunk.default", ("%0", 2, -1), ()),
    ("getitem", ("%1", 0), ()),
    ("getitem", ("%1", 1), ()),
    ("silu.default", ("%2",), ()),
    ("mul.Tensor", ("%4", "%3"), ()),
)
ROUTINGS = {
    "random": ([9, 9, 9], [1, 1, 1, 1, 1, 1]),
    "all to one rank": ([9, 9, 9], [0, 0, 1, 1, 0, 0]),
    "idle experts": ([9, 4, 7], [9, 0, 0, 1, 1, 1]),
    "a rank without tokens": ([5, 0, 1], [1, 1, 0, 0, 1, 1]),
}
"""The tokens of each rank, and how popular each expert is."""


def operands(tokens, popularity):
    torch.manual_seed(0)
    chosen = torch.tensor(popularity).float().expand(tokens, -1).multinomial(2)
    shapes = [
        (tokens, WIDTH),
        (tokens, 2),
        (EXPERTS, 48, WIDTH),
        (EXPERTS, 48),
        (EXPERTS, WIDTH, 24),
        (EXPERTS, WIDTH),
    ]
    return (
        chosen,
        [torch.randn(shape).div(3).requires_grad_() for shape in shapes],
        torch.randn(tokens, WIDTH),
    )


def plain(chosen, tokens, weights, up, up_bias, down, down_bias):
    gate, linear = (torch.einsum("tw,ehw->teh", tokens, up) + up_bias).chunk(2, -1)
    outputs = torch.einsum("teh,ewh->tew", F.silu(gate) * linear, down) + down_bias
    return torch.einsum("te,tew->tw", torch.zeros(len(tokens), EXPERTS).scatter(1, chosen, weights), outputs)


def compare(routing, dtype, is_divided, is_frozen):
    """Returns the host syncs of both passes."""
    counts, popularity = ROUTINGS[routing]
    chosen, leaves, seed = operands(sum(counts), popularity)
    expected = plain(chosen, *leaves)
    expected = [expected, *torch.autograd.grad(expected, leaves, seed)]
    rank, rows, experts, dispatcher = dist.get_rank(), slice(None), slice(None), None
    if is_divided:
        rows, experts = slice(sum(counts[:rank]), sum(counts[: rank + 1])), slice(2 * rank, 2 * rank + 2)
        dispatcher = AllToAllDispatcher(dist.group.WORLD, ActivityClock(torch.device("cuda", rank)))
    parts = [rows] * 2 + [experts] * 4
    own = [leaf.detach()[part].cuda() for leaf, part in zip(leaves, parts, strict=True)]
    learning = [leaf.requires_grad_() for leaf in own[: 2 if is_frozen else 6]]
    chosen, seed = chosen[rows].cuda(), seed[rows].cuda()
    with events.recording() as recorded:
        actual = routed_experts(own[0], chosen, *own[1:], SWIGLU, True, dtype, torch.float32, dispatcher)
        actual = [actual, *torch.autograd.grad(actual, learning, seed)]
    for ours, theirs, part in zip(actual, expected, [rows, *parts], strict=False):
        error = (ours.cpu() - theirs[part]).norm()
        assert error <= 4 * torch.finfo(dtype).eps * theirs[part].norm(), (routing, dtype, is_divided)
    return len(recorded.where(kind="sync"))


def compare_all():
    for routing in ROUTINGS:
        for dtype in (torch.float32, torch.bfloat16):
            for is_frozen in (False, True):
                syncs = [compare(routing, dtype, is_divided, is_frozen) for is_divided in (False, True)]
                assert gpus.are_real() or syncs == [0 if dtype == torch.bfloat16 else 2, 1]


def test_any_routing_gives_the_plain_result_with_one_sync_for_the_counts():
    gpus.call_on_ranks(RANKS, compare_all)


def memory_of(chosen):
    """Returns what the forward pass keeps, and the peak of both passes."""
    device = torch.device("cuda", dist.get_rank())
    shapes = [(len(chosen), 128), chosen.shape, (2, 96, 128), (2, 128, 48)]
    tokens, weights, up, down = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    dispatcher = AllToAllDispatcher(dist.group.WORLD, ActivityClock(device))
    arguments = tokens, chosen.to(device), weights, up, None, down, None, SWIGLU, True
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loss = routed_experts(*arguments, torch.float32, torch.float32, dispatcher).sum()
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    return kept, torch.cuda.max_memory_allocated() - before


def memory_under_even_and_crowded_routing():
    pairs = torch.arange(1200).view(-1, 2)
    return memory_of(pairs % EXPERTS), memory_of(pairs % 2)


@pytest.mark.slow
def test_a_rank_that_gets_all_tokens_keeps_no_more_and_needs_only_the_planned_reserve():
    reserve = 4 * (
        1200 * (128 + 96) + 2 * 144 * 128
    )  # Its rows, the gate's input and the weights' gradients.
    for even, crowded in gpus.call_on_ranks(RANKS, memory_under_even_and_crowded_routing):
        assert crowded[0] <= even[0]
        assert crowded[1] <= even[1] + reserve
