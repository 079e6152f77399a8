"""A mixture's experts as one op.

It saves the tokens rather than their copies for each expert, and the gate's input. The routing weights scale
the gate's result, before the second product, so that their gradient does not need the experts' outputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autostage.runtime.capture.fused_op import FusedTraits, fused
from autostage.runtime.capture.kernels.autocast import without_autocast
from autostage.runtime.capture.kernels.experts_dispatch import Dispatcher, Round
from autostage.runtime.capture.kernels.experts_gate import Gate, apply_gate

STACKED = ("up", "up_bias", "down", "down_bias")
"""The operands whose first dimension counts experts."""


@fused(FusedTraits({"tokens": (1,), "chosen": (1,), "weights": (1,)}, autocast=("tokens", *STACKED)))
def routed_experts(
    tokens: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    gate: Gate,
    transposed: bool,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
    dispatcher: Dispatcher | None = None,
) -> Tensor:
    """Returns each token's weighted sum of `gate(token @ up + up_bias) @ down + down_bias` over its experts.

    `tokens` is (tokens, width), and `chosen` and `weights` are (tokens, k). The matrices are (experts,
    inputs, outputs), or `transposed` as in a linear layer.
    """
    floats = [
        t if t is None else t.to(compute_dtype) for t in (tokens, weights, up, up_bias, down, down_bias)
    ]
    experts = len(up) * (dispatcher.ranks if dispatcher else 1)
    setting = _Setting(gate, transposed, dtype, experts, dispatcher or Dispatcher())
    with without_autocast(tokens):
        return _RoutedExperts.apply(setting, chosen, *floats)


class _Setting(NamedTuple):
    gate: Gate
    transposed: bool
    dtype: torch.dtype
    experts: int
    dispatcher: Dispatcher


class _Projection:
    """One of the experts' two linear layers, and the gradients that the rounds have given it so far."""

    def __init__(
        self, matrices: Tensor, bias: Tensor | None, transposed: bool, learns: Sequence[bool] = ()
    ) -> None:
        """`learns` says whether the matrices and the bias take gradients."""
        self._matrices, self._bias = matrices.mT if transposed else matrices, bias
        self._transposed, self.learns = transposed, learns
        self._gradients: list[Tensor | None] = [None, None]

    def forward(self, part: Round, rows: Tensor, bias_scales: Tensor | None = None) -> Tensor:
        result = part.runs.product(rows, self._matrices[part.experts])
        if self._bias is not None:
            result.addmm_(_bias_rows(part, rows, bias_scales), self._bias[part.experts])
        return result

    def input_gradient(self, part: Round, gradient: Tensor) -> Tensor:
        return part.runs.product(gradient, self._matrices[part.experts].mT)

    def bias_scales_gradient(self, part: Round, gradient: Tensor) -> Tensor | int:
        if self._bias is None:
            return 0
        return (gradient @ self._bias[part.experts].T).mul_(part.runs.membership(gradient)).sum(1, True)

    def learn_matrices(self, part: Round, rows: Tensor, gradient: Tensor) -> None:
        self._add(0, part, part.runs.matrix_gradients(rows, gradient, self._matrices))

    def learn_bias(self, part: Round, gradient: Tensor, bias_scales: Tensor | None = None) -> None:
        if self.learns[1]:
            self._add(1, part, _bias_rows(part, gradient, bias_scales).T @ gradient)

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        matrices, bias = self._gradients
        return matrices.mT if matrices is not None and self._transposed else matrices, bias

    def _add(self, index: int, part: Round, gradient: Tensor) -> None:
        if (total := self._gradients[index]) is None:
            self._gradients[index] = gradient
        else:
            total[part.experts].add_(gradient)


def _bias_rows(part: Round, rows: Tensor, scales: Tensor | None) -> Tensor:
    membership = part.runs.membership(rows)
    return membership if scales is None else membership.mul_(scales)


class _Pairs:
    """Spreads the tokens' values over their pairs, and collects what the rounds bring back for those."""

    def __init__(self, weights: Tensor) -> None:
        self._weights, self._collected = weights, dict[str, Tensor]()

    def dispatch(self, part: Round, rows: Tensor) -> Tensor:
        return part.dispatch(rows.index_select(0, part.pairs // self._weights.size(1)))

    def dispatch_weights(self, part: Round) -> Tensor:
        return part.dispatch(self._weights.reshape(-1, 1).index_select(0, part.pairs))

    def collect(self, name: str, part: Round, rows: Tensor) -> None:
        rows = part.combine(rows)
        if name not in self._collected:
            self._collected[name] = rows.new_empty(self._weights.numel(), rows.size(1))
        self._collected[name].index_copy_(0, part.pairs, rows)

    def take(self, name: str) -> Tensor:
        """Returns (tokens, k, width). Summing these is deterministic, which `index_add_` on a GPU is not."""
        rows = self._collected.pop(name)
        return rows.view(*self._weights.shape, rows.size(1))


class _RoutedExperts(torch.autograd.Function):
    """Only the first round saves its gate's input. The backward pass computes the others' again."""

    @staticmethod
    def forward(
        ctx: Any, setting: _Setting, chosen: Tensor, tokens: Tensor, weights: Tensor, *stacked: Any
    ) -> Tensor:
        up, down = (_Projection(stacked[at], stacked[at + 1], setting.transposed) for at in (0, 2))
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(setting.experts, dtype=experts.dtype, device=experts.device)
        counts = setting.dispatcher.count(torch.searchsorted(experts, numbers, right=True, out_int32=True))
        pairs, gate, first_hidden = _Pairs(weights), setting.gate, None
        for part in setting.dispatcher.rounds(order, counts):
            scales = pairs.dispatch_weights(part)
            hidden = up.forward(part, pairs.dispatch(part, tokens))
            first_hidden = hidden if first_hidden is None else first_hidden
            # Values without a name are freed as soon as they have been read.
            pairs.collect("outputs", part, down.forward(part, apply_gate(gate, hidden) * scales, scales))
            del hidden
        ctx.setting = setting
        ctx.save_for_backward(order, counts, first_hidden, tokens, weights, *stacked)
        return pairs.take("outputs").sum(1).to(setting.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        order, counts, hidden, tokens, weights, *stacked = ctx.saved_tensors
        setting, (_, _, tokens_learn, weights_learn, *learns) = ctx.setting, ctx.needs_input_grad
        up, down = (
            _Projection(stacked[at], stacked[at + 1], setting.transposed, learns[at : at + 2])
            for at in (0, 2)
        )
        pairs, gradient = _Pairs(weights), gradients[0].to(tokens.dtype)
        with without_autocast(tokens):
            for part in setting.dispatcher.rounds(order, counts):
                if hidden is None:
                    hidden = up.forward(part, pairs.dispatch(part, tokens))
                of_hidden = _to_hidden(part, pairs, setting.gate, down, hidden, gradient, weights_learn)
                hidden = None
                up.learn_bias(part, of_hidden)
                if up.learns[0]:
                    up.learn_matrices(part, pairs.dispatch(part, tokens), of_hidden)
                if tokens_learn:
                    pairs.collect("tokens", part, up.input_gradient(part, of_hidden))
                del of_hidden
            of_tokens = pairs.take("tokens").sum(1) if tokens_learn else None
        of_weights = pairs.take("weights").squeeze(2) if weights_learn else None
        return None, None, of_tokens, of_weights, *up.gradients(), *down.gradients()


def _to_hidden(
    part: Round,
    pairs: _Pairs,
    gate: Gate,
    down: _Projection,
    hidden: Tensor,
    gradient: Tensor,
    weights_learn: bool,
) -> Tensor:
    """Takes the tokens' gradient back through the second product and the gate."""
    scales, of_outputs = pairs.dispatch_weights(part), pairs.dispatch(part, gradient)
    with torch.enable_grad():
        hidden = hidden.detach().requires_grad_()
        gated = apply_gate(gate, hidden)
    down.learn_bias(part, of_outputs, scales)
    if down.learns[0]:
        down.learn_matrices(part, gated * scales, of_outputs)
    of_scaled = down.input_gradient(part, of_outputs)
    if weights_learn:
        of_scales = (of_scaled * gated).sum(1, True) + down.bias_scales_gradient(part, of_outputs)
        pairs.collect("weights", part, of_scales)
    del of_outputs
    return torch.autograd.grad(gated, hidden, of_scaled.mul_(scales))[0].contiguous()
