"""An output head and its cross-entropy as one op, which holds the logits of a few tokens at a time.

A chunk's gradients are computed while its logits are there, in the forward pass, and the backward pass only
scales them. The weight's gradient adds up all tokens, so that takes one scale for them all. Where each token
has its own, the backward pass computes the logits again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.capture.fused_op import FusedTraits, fused
from autostage.runtime.capture.kernels.autocast import without_autocast
from autostage.runtime.capture.kernels.logit_steps import LogitSteps, apply_steps, step_gradients
from autostage.runtime.cuda import gpus

LOSS, PREDICTION = 0, 1
"""The columns of the op's result."""
MAX_CLASSES = 2**24
"""Up to here, fp32 holds a prediction exactly."""


class VocabularyShard(NamedTuple):
    """A rank's place among those that each hold an equal run of the classes."""

    rank: int
    ranks: int
    gather: Callable[[Tensor], Tensor]
    """Stacks all ranks' tensors along a new first dimension."""


_WHOLE = VocabularyShard(0, 1, lambda own: own[None])


@fused(FusedTraits(across={"hidden": (-1,), "labels": (-1,)}, autocast=("hidden", "weight", "bias")))
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    dtype: torch.dtype,
    chunk_tokens: int,
    transposed: bool = False,
    steps: LogitSteps = (),
    ignore_index: int | None = None,
    smoothing: float = 0.0,
    is_summed: bool = False,
    predicts: bool = False,
    shard: VocabularyShard = _WHOLE,
) -> Tensor:
    """Returns each token's loss and, if it `predicts`, its likeliest class, along the last dimension.

    The head multiplies in `dtype`, and its weight has a row for each class unless it is `transposed`. The
    last dimension of `labels` is 1. `is_summed` promises that all tokens' losses get the same gradient.
    With a `shard`, the gradient of `hidden` is this rank's term of it.
    """
    rows = hidden.to(dtype).reshape(-1, hidden.shape[-1])
    weight, bias = (weight.T if transposed else weight).to(dtype), None if bias is None else bias.to(dtype)
    labels = rows.new_zeros(len(rows), 1, dtype=torch.int64) if labels is None else labels.reshape(-1, 1)
    head = _ChunkedHead(chunk_tokens, steps, ignore_index, smoothing, predicts, shard)
    operands = rows, weight, bias, labels.long()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        result = _HeadLoss.apply(*operands, head, is_summed)
    else:
        result = head.run(*operands)[0]
    return result.view(*hidden.shape[:-1], 1 + predicts)


def require_classes(indices: Tensor, classes: int) -> None:
    """Fails for an index that is no class, as torch's own ops do, and without waiting for a GPU."""
    indices.new_zeros(1).expand(classes).gather(0, indices.flatten().long())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, head, is_summed = arguments
        wanted = ctx.needs_input_grad[:3]
        ctx.head, ctx.dtype = head, operands[0].dtype
        ctx.is_early = is_summed or not any(wanted[1:])
        result, gradients = head.run(*operands, wanted if ctx.is_early else _NO_GRADIENTS)
        ctx.save_for_backward(*(gradients if ctx.is_early else operands))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        scales = gradients[0][:, LOSS, None]
        if not ctx.is_early:
            results = ctx.head.run(*ctx.saved_tensors, ctx.needs_input_grad[:3], scales)[1]
            return *(None if t is None else t.to(ctx.dtype) for t in results), None, None, None
        common = scales[:1].sum()
        scaled = (
            _scaled(saved, scale, ctx.dtype)
            for saved, scale in zip(ctx.saved_tensors, (scales, common, common), strict=True)
        )
        return *scaled, None, None, None


def _scaled(gradient: Tensor | None, scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    """It overwrites the gradient where it can, since a weight's is as large as the weight."""
    if gradient is None:
        return None
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


_NO_GRADIENTS = (False, False, False)


@dataclass(frozen=True)
class _ChunkedHead:
    chunk_tokens: int
    steps: LogitSteps
    ignore_index: int | None
    smoothing: float
    predicts: bool
    shard: VocabularyShard

    def run(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        wanted: tuple[bool, ...] = _NO_GRADIENTS,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the op's result, and the `wanted` gradients of the sum of the losses times `scales`."""
        wide = torch.promote_types(rows.dtype, torch.float32)
        counted = labels != self.ignore_index if self.ignore_index is not None else torch.ones_like(labels)
        labels, counted = labels * counted, counted.to(wide)
        require_classes(labels, len(weight) * self.shard.ranks)
        scales = counted if scales is None else counted * scales
        result = rows.new_empty(len(rows), 1 + self.predicts, dtype=wide)
        of_rows = rows.new_empty(rows.shape) if wanted[0] else None
        of_bias = rows.new_zeros(len(weight), dtype=wide) if wanted[2] else None
        of_weight = None
        starts = range(0, max(len(rows), 1), self.chunk_tokens)
        with without_autocast(rows):
            # Meta tensors only count memory, and no later chunk needs more than the second.
            for start in starts[:2] if rows.is_meta else starts:
                part = slice(start, start + self.chunk_tokens)
                logits, kept = apply_steps(self.steps, F.linear(rows[part], weight, bias))
                result[part] = self._softmax(logits, labels[part], scales[part] if any(wanted) else None)
                if any(wanted):
                    logits = step_gradients(self.steps, kept, logits)
                if of_rows is not None:
                    torch.mm(logits, weight, out=of_rows[part])
                if wanted[1]:
                    of_weight = _add_product(of_weight, logits.T, rows[part], wide)
                if of_bias is not None:
                    of_bias += logits.sum(0, dtype=wide)
                del logits, kept
        result[:, LOSS].masked_fill_(counted[:, 0] == 0, 0)  # Class 0 may be ruled out, by a bias of -inf.
        return result, [of_rows, of_weight, of_bias]

    def _softmax(self, logits: Tensor, labels: Tensor, scales: Tensor | None) -> Tensor:
        """Returns a chunk's rows of the result. With `scales`, it leaves the logits' gradient in `logits`."""
        wide, width = torch.promote_types(logits.dtype, torch.float32), logits.shape[1]
        first, classes, smoothing = self.shard.rank * width, self.shard.ranks * width, self.smoothing
        columns = (labels - first).clamp(0, width - 1)
        is_own = columns == labels - first
        own = {"label": logits.gather(1, columns).to(wide).where(is_own, 0)}
        if self.predicts:
            top, best = logits.max(1, keepdim=True)
            own |= {"top": top.to(wide), "best": (best + first).to(wide)}
        else:
            own["top"] = logits.amax(1, keepdim=True).to(wide)
        if smoothing:
            own["sum"] = logits.sum(1, keepdim=True, dtype=wide)
        powers = (logits.sub_(own["top"]) if logits.dtype == wide else logits - own["top"]).exp_()
        own["mass"] = powers.sum(1, keepdim=True)

        each = dict(zip(own, self.shard.gather(torch.stack([*own.values()])).unbind(1), strict=True))
        top, holder = each["top"].max(0)
        mass = (each["mass"] * (each["top"] - top).exp()).sum(0)
        loss = surprise = top - each["label"].sum(0) + mass.log()
        if smoothing:
            loss = (1 - smoothing) * loss + smoothing * (top - each["sum"].sum(0) / classes + mass.log())
        if scales is not None:
            factors, floor = scales * (own["top"] - top).exp() / mass, scales * (-smoothing / classes)
            if smoothing:
                torch.addcmul(floor, powers, factors, out=logits)
            else:
                torch.mul(powers, factors, out=logits)
            at_label = (scales * (torch.expm1(-surprise) + smoothing) + floor).to(logits.dtype)
            logits.scatter_(1, columns, torch.where(is_own, at_label, logits.gather(1, columns)))
        return torch.cat([loss, each["best"].gather(0, holder[None])[0]], 1) if self.predicts else loss


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds up in `dtype`, since a sum in 16 bits would lose more with each chunk."""
    if left.dtype == dtype:
        return left @ right if total is None else total.addmm_(left, right)
    if not (left.is_meta or (left.is_cuda and gpus.widens_products(left.device.index))):
        return (left @ right).to(dtype) if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.addmm(total, left, right, out_dtype=dtype, out=total)
