"""The graph as one rank runs it under context, sequence and expert parallelism.

The cost tables then need to know only the tensor degree. They give an op in a tensor block its part of each
amount, but a block's first layers all of their scratch memory and its last layers all of their output.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, Op, Parameter, Scaled, TensorBlock, TokenWork
from autostage.placement.config.parallel_config import OpSharing

_Bytes = NDArray[np.int64]
"""Fixed, and for each sample."""

_WORK = ("flops", "backward_flops", "bytes_moved", "backward_bytes_moved")
_SCRATCH = ("forward_scratch_bytes", "backward_scratch_bytes")
_MEMORY = (
    *("output_bytes", "sent_bytes", "saved_bytes", "undivided_saved_bytes", "deferred_input_bytes"),
    *_SCRATCH,
)
_GATHERS_ITS_INPUT = TokenWork(is_divided=False)
_TILE_TOKENS = 4096
"""The longest side of the tiles in which the runtime's ring builds a mask."""
_TILE_BYTES = 6
"""For each pair of tokens in a mask's tile: the mask, its terms and the kernel's copy."""
_LOG_SUM_PART = 32
"""The log-sum-exp is at most about this much smaller than the queries."""


def local_graph(graph: Graph, sharing: OpSharing) -> Graph:
    if (sharing.sequence, sharing.context, sharing.expert) == (False, 1, 1):
        return graph
    ops = [_LocalOp(op) for op in graph.ops]
    for op in ops if sharing.context > 1 else ():
        _divide_by_context(op, graph, sharing)
    if sharing.sequence:
        _divide_by_sequence(ops, graph, sharing)
    for op in ops:
        if op.whole.routed_bytes:  # What does not grow with the samples is the weights and their gradients.
            op.divide((*_WORK, *_MEMORY), 1, fixed_by=sharing.expert)
            if sharing.expert > 1:
                _exchange_with_experts(op, graph)
    return graph.model_copy(
        update={
            "ops": [op.whole.model_copy(update=op.changes) if op.changes else op.whole for op in ops],
            "parameters": [_local_parameter(parameter, sharing.expert) for parameter in graph.parameters],
            "tensor_blocks": [_local_block(block, sharing.context) for block in graph.tensor_blocks],
        }
    )


def gathered_inputs(graph: Graph) -> dict[int, list[int]]:
    """Maps each value that a block's first layers gather under sequence parallelism to those layers."""
    readers: dict[int, list[int]] = {}
    for index, op in enumerate(graph.ops):
        if op.tensor_block is not None and op.in_sequence == _GATHERS_ITS_INPUT:
            readers.setdefault(op.inputs[0], []).append(index)
    return readers


def backward_trips(graph: Graph, op: Op) -> int:
    """Counts the exchanges of routed rows: gradients both ways, and the tokens again if experts learn."""
    return op.needs_grad * (2 + any(graph.parameters[index].trainable for index in op.parameters))


class _LocalOp:
    """An op's amounts, while they are being changed."""

    def __init__(self, whole: Op) -> None:
        self.whole, self.changes = whole, dict[str, Scaled]()

    def __getitem__(self, name: str) -> _Bytes:
        return np.array(self.changes.get(name) or getattr(self.whole, name))

    def __setitem__(self, name: str, amount: _Bytes) -> None:
        self.changes[name] = max(int(amount[0]), 0), max(int(amount[1]), 0)

    def divide(self, names: Iterable[str], sample_by: int, fixed_by: int = 1) -> None:
        for name in names if fixed_by * sample_by > 1 else ():
            if (amount := self.changes.get(name) or getattr(self.whole, name)) and any(amount):
                self.changes[name] = amount[0] // fixed_by, amount[1] // sample_by

    def gather(self, size_bytes: _Bytes) -> None:
        """The op reads a copy with all ranks' tokens, which it may save. The parts arrive beside it."""
        self["saved_bytes"] = np.maximum(self["saved_bytes"], size_bytes * self.whole.needs_grad)
        for name in _SCRATCH:
            self[name] += 2 * size_bytes


def _divide_by_context(op: _LocalOp, graph: Graph, sharing: OpSharing) -> None:
    work = op.whole.in_context
    if work is None:
        return
    if op.whole.kind == "attention_mask":
        if sharing.context_exchange == "ring":  # Its attention builds the tiles.
            op.changes = dict.fromkeys((*_WORK, "output_bytes", *_SCRATCH), (0, 0))
        return
    if work.is_divided:
        op.divide((*_WORK, *_MEMORY, "routed_bytes"), sharing.context)
    if any(work.gathered_bytes):
        op.gather(np.array(work.gathered_bytes))
    if op.whole.attention:
        _exchange_attention(op, graph, sharing)


def _exchange_attention(op: _LocalOp, graph: Graph, sharing: OpSharing) -> None:
    whole, ranks = op.whole, sharing.context
    assert whole.attention
    query, keys = (
        np.array(size) // ranks for size in (whole.attention.query_bytes, whole.attention.key_value_bytes)
    )
    masks = [graph.ops[source] for source in whole.inputs if graph.ops[source].kind == "attention_mask"]
    mask_bytes = np.array(whole.undivided_saved_bytes)
    if whole.tensor_block is None:
        mask_bytes = (np.array(whole.saved_bytes) - 4 * ranks * query).clip(0) * bool(masks)
    saved = (op["saved_bytes"] - mask_bytes // (1, ranks)).clip(0)
    tensor = 1 if whole.tensor_block is None else sharing.tensor
    if sharing.context_exchange == "all-to-all":
        keys = keys * max(ranks * tensor // whole.attention.key_value_heads, 1)
        saved = np.maximum(saved, (2 * query + keys) * whole.needs_grad)
        # The next layer saves the result that came back, beside the kernel's own.
        op["saved_bytes"] = saved + query * whole.needs_grad + mask_bytes
        op["undivided_saved_bytes"] = np.array(whole.undivided_saved_bytes)
        op["forward_scratch_bytes"] += (
            query + keys + np.maximum(query + keys, 3 * query) + tensor * mask_bytes
        )
        op["backward_scratch_bytes"] += query + 2 * (query + keys)
        return
    wide = 1 if whole.fp32_product else 2  # Results and gradients are added up in fp32.
    side = min(_TILE_TOKENS, (graph.tokens_per_sample or 0) // ranks // 2)
    tile = np.array((0, _TILE_BYTES * side**2 * tensor * bool(masks)))
    op["saved_bytes"] = (2 * query + keys + query // _LOG_SUM_PART) * whole.needs_grad
    op["undivided_saved_bytes"] = 0 * query
    op["forward_scratch_bytes"] = (1 + wide) * query + 3 * keys + tile
    op["backward_scratch_bytes"] = (2 + wide) * query + (3 + 3 * wide) * keys + tile


def _divide_by_sequence(ops: list[_LocalOp], graph: Graph, sharing: OpSharing) -> None:
    ranks = sharing.tensor
    for op in ops:
        if (work := op.whole.in_sequence) is None:
            continue
        if work.is_divided and op.whole.tensor_block is None:
            op.divide((*_WORK, *_MEMORY, "routed_bytes"), ranks)
        elif (
            work.is_divided
        ):  # It ends a block. The term of all tokens is scattered, and its gradient gathered.
            for name in _SCRATCH:  # With several samples, the ranks' parts are copied into order.
                op[name] += 2 * ranks * op["output_bytes"]
            op.divide(("output_bytes", "sent_bytes"), ranks)
        elif any(work.gathered_bytes):
            op.gather(np.array(work.gathered_bytes) // (1, sharing.context))
    for source, columns in gathered_inputs(graph).items():
        first, *others = (ops[index] for index in columns)
        own = ops[source]["sent_bytes" if ops[source].whole.sent_bytes else "output_bytes"]
        for op in (first, *others):  # They run as one call, which keeps only the rank's own tokens.
            op["saved_bytes"] -= op["undivided_saved_bytes"] * (op is not first)
            op["undivided_saved_bytes"] = 0 * own
        results = sum(op["output_bytes"] // ranks for op in others)
        first["forward_scratch_bytes"] += ranks * own + results
        first["backward_scratch_bytes"] = ranks * own + results // 2  # The tables double it.


def _exchange_with_experts(op: _LocalOp, graph: Graph) -> None:
    """Adds the sorting of the rows that cross between ranks, and a reserve for uneven routing.

    However uneven it is, its further rounds need room for one more set of rows and the gate's input.
    """
    routed = op["routed_bytes"] * (0, 1)
    reserve = routed + op["saved_bytes"] * (0, 1)
    op["bytes_moved"] += 4 * routed
    op["backward_bytes_moved"] += 2 * backward_trips(graph, op.whole) * routed
    op["forward_scratch_bytes"] += reserve
    op["backward_scratch_bytes"] += reserve * op.whole.needs_grad


def _local_parameter(parameter: Parameter, expert: int) -> Parameter:
    if not parameter.stacks_experts or expert == 1:
        return parameter
    return parameter.model_copy(update={"size_bytes": parameter.size_bytes // expert})


def _local_block(block: TensorBlock, context: int) -> TensorBlock:
    def divided(amount: Scaled) -> Scaled:
        return amount[0], amount[1] // context

    returned = block.returned_bytes and divided(block.returned_bytes)
    return block.model_copy(
        update={"reduced_bytes": divided(block.reduced_bytes), "returned_bytes": returned}
    )
