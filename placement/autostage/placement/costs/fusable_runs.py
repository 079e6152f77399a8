"""The runs of simple ops that a compiler fuses on a GPU, and the time that this saves.

A fused run reads its inputs and writes its results once, and keeps the values between them in registers.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Op, Scaled
from autostage.placement.costs.activations import is_view
from autostage.placement.hardware.device import Device

_SEVERAL_KERNELS = {"scaled_rms_norm", "rotary_embedding", "gated_activation"}
"""The fused ops that can be compiled. Each runs several kernels, so it gains even by itself."""
_FUSABLE = {
    *_SEVERAL_KERNELS,
    *("add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "abs"),
    *("exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "softplus", "clamp", "clamp_min", "hardtanh"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "elu", "hardswish", "hardsigmoid"),
    *("where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum"),
    *("to", "type_as", "_to_copy", "clone", "contiguous", "reshape", "cat", "stack", "pad", "dropout"),
    *("sum", "mean", "var", "amax", "softmax", "log_softmax", "cross_entropy_loss"),
    *("layer_norm", "rms_norm", "group_norm", "batch_norm"),
}
_CALL_LAUNCHES = 4
"""A call of compiled code, with its guards and its kernel, is taken to cost as much as so many ops."""


class FusableRun(NamedTuple):
    """Consecutive ops, in which at least two kernels move memory."""

    ops: range
    traffic_share: float
    """The part of their memory traffic that is left once they are fused."""
    signature: Hashable
    """Equal for the runs of equal layers, which are compiled once."""

    def saved_seconds(self, op_seconds: NDArray[np.float64], device: Device) -> float:
        """For one micro-batch. `op_seconds` has each op's eager forward and backward time."""
        eager = op_seconds[self.ops.start : self.ops.stop]
        traffic = np.maximum(eager - device.op_seconds, 0).sum()
        calls = np.count_nonzero(eager.sum(0))
        return float(eager.sum() - traffic * self.traffic_share - calls * _CALL_LAUNCHES * device.op_seconds)


def fusable_runs(ops: Sequence[Op], cuts: Collection[int], samples: int) -> list[FusableRun]:
    """No run crosses one of the `cuts`. Products, attention and fused ops end a run too."""

    def size(amount: Scaled) -> int:
        return amount[0] + amount[1] * samples

    last_reader = {source: index for index, op in enumerate(ops) for source in op.inputs}
    spans: list[range] = []
    for index, op in enumerate(ops):
        if (is_view(op) or op.kind.removesuffix("_") in _FUSABLE) and not op.exchanges:
            goes_on = spans and spans[-1].stop == index and index not in cuts
            spans.append(range(spans.pop().start if goes_on else index, index + 1))
    runs = []
    for span in spans:
        moving = [index for index in span if size(ops[index].bytes_moved)]
        if len(moving) < 2 and not any(ops[index].kind in _SEVERAL_KERNELS for index in moving):
            continue
        read = {source for index in span for source in ops[index].inputs if source not in span}
        written = {index for index in span if last_reader.get(index, len(ops)) not in span}
        fused = sum(size(ops[index].output_bytes) for index in read | written)
        share = min(fused / sum(size(ops[index].bytes_moved) for index in moving), 1)
        runs.append(FusableRun(span, share, tuple((ops[at].kind, ops[at].output_bytes) for at in span)))
    return runs
