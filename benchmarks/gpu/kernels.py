"""The CUDA kernels of fused experts and of ring attention, beside plain PyTorch on one card.

The GPU tests compare each pair's results. Run as a program, this times them in turns and prints JSON.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.capture.kernels.experts_products import ExpertRuns
from autostage.runtime.parallel.context.block_kernels import BlockOperands
from autostage.runtime.parallel.context.blocks import AttentionBlock
from autostage.runtime.parallel.context.ring import _RingAttention

_ROUNDS, _CALLS = 5, 3


class Pair(NamedTuple):
    """Two ways to the same result and gradients. `plain` takes the dtype to compute in."""

    ours: Callable[[], Sequence[Tensor]]
    plain: Callable[[torch.dtype], Sequence[Tensor]]


def expert_products(counts: Sequence[int], inputs: int, outputs: int, transposed: bool = False) -> Pair:
    """A product for experts with `counts` rows each, in bf16, against a loop over the experts."""
    shape = (len(counts), outputs, inputs) if transposed else (len(counts), inputs, outputs)
    rows, matrices, gradient = (
        torch.randn(size, device="cuda").bfloat16()
        for size in ((sum(counts), inputs), shape, (sum(counts), outputs))
    )
    matrices = matrices.mT if transposed else matrices
    ends = torch.tensor(counts).cumsum(0).int().cuda()

    def ours() -> Sequence[Tensor]:
        runs = ExpertRuns(ends)
        of_matrices = runs.matrix_gradients(rows, gradient, matrices)
        return runs.product(rows, matrices), runs.product(gradient, matrices.mT), of_matrices

    def plain(dtype: torch.dtype) -> Sequence[Tensor]:
        left, right = (each.detach().to(dtype).requires_grad_() for each in (rows, matrices))
        pairs = zip(left.split(list(counts)), right.unbind(), strict=True)
        result = torch.cat([part @ matrix for part, matrix in pairs])
        return result, *torch.autograd.grad(result, (left, right), gradient.to(dtype))

    return Pair(ours, plain)


class _OneCardRing(NamedTuple):
    """Gives the ring's forward and backward pass the blocks of all ranks, which need no transfer here."""

    borders: Sequence[int]
    mask: Tensor | None

    def visits(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        yield 0, (key, value)

    def blocks(
        self, owner: int, query: Tensor, held: Sequence[Tensor]
    ) -> Iterator[tuple[AttentionBlock, BlockOperands]]:
        for rows, columns in product([slice(*ends) for ends in pairwise(self.borders)], repeat=2):
            if columns.start <= rows.start:
                mask = None if self.mask is None else self.mask[..., rows, columns]
                operands = query[:, :, rows], held[0][:, :, columns], held[1][:, :, columns]
                settings = mask, mask is None and rows == columns, 0.0, query.shape[-1] ** -0.5
                yield AttentionBlock(rows, columns), BlockOperands(*operands, *settings)

    def pass_on(self, tensors: Sequence[Tensor], owner: int) -> Callable[[], Sequence[Tensor]]:
        return lambda: tensors


def ring_attention(
    borders: Sequence[int], heads: tuple[int, int], width: int, dtype: torch.dtype, window: int | None = None
) -> Pair:
    """Causal attention in blocks between the `borders`, against one call. `heads` are queries' and keys'."""
    tokens, mask = borders[-1], None
    *operands, gradient = (
        torch.randn(2, tokens, heads[kind], width, device="cuda").to(dtype).transpose(1, 2)
        for kind in (0, 1, 1, 0)
    )
    if window:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device="cuda").tril().triu(1 - window)

    def run(attend: Callable[..., Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        leaves = [each.detach().to(dtype).requires_grad_() for each in operands]
        result = attend(*leaves)
        return result, *torch.autograd.grad(result, leaves, gradient.to(dtype))

    def whole(*leaves: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*leaves, mask, is_causal=mask is None, enable_gqa=True)

    return Pair(
        lambda: run(lambda *leaves: _RingAttention.apply(_OneCardRing(borders, mask), *leaves), dtype),
        lambda wide: run(whole, wide),
    )


def _seconds(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / _CALLS


def _timed(name: str, pair: Pair) -> dict[str, str | float]:
    ways = [pair.ours, lambda: pair.plain(torch.bfloat16)]
    rounds = []
    for number in range(_ROUNDS + 1):
        order = -1 if number % 2 else 1
        rounds.append([_seconds(way) for way in ways[::order]][::order])
    del rounds[0]  # It loads the kernels.
    return {
        "kernel": name,
        "call_seconds": median(ours for ours, _ in rounds),
        "plain_call_seconds": median(plain for _, plain in rounds),
        "speed_ratio": median(plain / ours for ours, plain in rounds),
    }


def main() -> None:
    """At the sizes of Qwen3-30B-A3B and Llama-3-8B, or on the stand-in at a small part of them."""
    part = 1 if torch.version.cuda else 32
    counts = torch.randint(512 // part, (128 // part,)).tolist()
    borders = range(0, 8192 // part + 1, 2048 // part)
    rows = [
        _timed("experts' grouped products", expert_products(counts, 2048 // part, 1536 // part)),
        _timed(
            "ring attention in 10 blocks",
            ring_attention(borders, (32, 8), max(128 // part, 8), torch.bfloat16),
        ),
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
