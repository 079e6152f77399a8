"""What recomputation needs to know of each op: its kind of work, what it saves, and what it costs."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, Op
from autostage.placement.costs.activations import OpTables, Table, is_view

SAMPLES = (1, 16)
"""Choices are ranked at one micro-batch size, so that they are the same for all."""

_FLOPS_PER_BYTE = 300
_SENT_BYTE = 20
"""A byte that is sent takes as long as this many bytes of memory traffic."""
_SAVE_ONLY_OPERANDS = ("linear", "addmm", "mm", "conv1d", "conv2d", "conv3d", "embedding")
_RUN_ONCE = ("input", "head_loss")


class Work(IntEnum):
    """What an op spends its time on."""

    VIEW = 0
    ELEMENTWISE = 1
    PRODUCT = 2
    """Also any other op that exchanges data."""
    ATTENTION = 3
    ONCE = 4
    """It is never recomputed: the batch, and the head fused with its loss, which keeps no logits anyway."""


def has_products(op: Op) -> bool:
    """Whether the op computes more than one FLOP for each element of its result."""
    return op.flops[0] + op.flops[1] * SAMPLES[1] > op.output_bytes[0] + op.output_bytes[1] * SAMPLES[1]


def attends(op: Op) -> bool:
    return op.attention is not None or op.kind == "scaled_dot_product_attention"


class OpRoles:
    """A table for each fact, with a row for each op."""

    def __init__(self, whole: Graph, ops: OpTables, part: Table, exchanges: Sequence[Table]) -> None:
        """`part` is what a rank of a tensor group does of each op, and `exchanges` what it sends."""
        graph = ops.graph
        sent = sum((table[:, 1:3] for table in exchanges), np.zeros_like(ops.saved)) @ SAMPLES
        self.work = np.array([_work_of(op, bool(size)) for op, size in zip(whole.ops, sent, strict=True)])
        self.inputs = [op.inputs for op in graph.ops]
        self.saved, self.outputs = ops.saved, ops.outputs
        flops, moved = (ops.column(name) @ SAMPLES for name in ("flops", "bytes_moved"))
        self.cost = np.maximum(flops / _FLOPS_PER_BYTE, moved) * part[:, 0] + _SENT_BYTE * sent
        """The time of its forward pass, in bytes of memory traffic."""
        self.own = ops.saved.copy()
        """What it keeps if it is not recomputed, beside attention's result and `saves_operands`."""
        self.saves_operands: NDArray[np.bool_] = np.zeros(len(graph.ops), bool)
        """It saves its operands as they are, or rounded. So they can be recomputed without it."""
        self.is_transparent = self.saves_operands.copy()
        """It saves little but its operands and its result."""
        for index in np.flatnonzero(np.isin(self.work, (Work.PRODUCT, Work.ATTENTION))).tolist():
            self._look_into(graph, index, is_exchanged=bool(sent[index]))

    def _look_into(self, graph: Graph, index: int, is_exchanged: bool) -> None:
        op, is_attention = graph.ops[index], self.work[index] == Work.ATTENTION
        sources = [source for source in op.inputs if graph.ops[source].needs_grad or not is_attention]
        operands = sum(self.outputs[s] / (2 if graph.ops[s].sent_bytes else 1) for s in sources)
        own = (self.saved[index] - operands - is_attention * self.outputs[index]).clip(0)
        if (
            is_attention
        ):  # An exchange over heads saves what arrives, and a kernel that writes out scores those.
            self.own[index] = (self.saved[index] - self.outputs[index]).clip(0)
            is_transparent = not is_exchanged and own @ SAMPLES <= self.outputs[index] @ SAMPLES
        else:
            is_transparent = op.kind in _SAVE_ONLY_OPERANDS
        if is_transparent:
            learns = any(graph.parameters[parameter].trainable for parameter in op.parameters)
            self.is_transparent[index], self.own[index] = True, own
            self.saves_operands[index] = any(op.saved_bytes) or (
                op.needs_grad and (learns or len(op.inputs) > 1)
            )


def _work_of(op: Op, sends: bool) -> Work:
    if attends(op):
        return Work.ATTENTION
    if op.kind in _RUN_ONCE:
        return Work.ONCE
    if has_products(op) or sends or op.exchanges or op.kind in _SAVE_ONLY_OPERANDS:
        return Work.PRODUCT
    return Work.VIEW if is_view(op) else Work.ELEMENTWISE
