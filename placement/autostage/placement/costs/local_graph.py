"""The graph as one rank runs it under context, sequence and expert parallelism.

The cost tables then need to know only the tensor degree.
"""

from typing import Any

from autostage.api.documents.graph import Graph, Op, Parameter, Scaled, TensorBlock
from autostage.placement.config.parallel_config import OpSharing

_WORK = ("flops", "backward_flops", "bytes_moved", "backward_bytes_moved")
_MEMORY = (
    *("output_bytes", "sent_bytes", "saved_bytes", "undivided_saved_bytes"),
    *("forward_scratch_bytes", "backward_scratch_bytes", "deferred_input_bytes"),
)


def local_graph(graph: Graph, sharing: OpSharing) -> Graph:
    if (sharing.sequence, sharing.context, sharing.expert) == (False, 1, 1):
        return graph
    inner = {
        source
        for op in graph.ops
        for source in op.inputs
        if op.tensor_block is not None and graph.ops[source].tensor_block == op.tensor_block
    }
    return graph.model_copy(
        update={
            "ops": [_local_op(op, sharing, index not in inner) for index, op in enumerate(graph.ops)],
            "parameters": [_local_parameter(parameter, sharing.expert) for parameter in graph.parameters],
            "tensor_blocks": [_local_block(block, sharing.context) for block in graph.tensor_blocks],
        }
    )


def _local_op(op: Op, sharing: OpSharing, ends_block: bool) -> Op:
    amounts: dict[str, Any] = {}

    def divide(names: tuple[str, ...], fixed_by: int, sample_by: int) -> None:
        for name in names if fixed_by * sample_by > 1 else ():
            if (amount := amounts.get(name) or getattr(op, name)) and any(amount):
                amounts[name] = amount[0] // fixed_by, amount[1] // sample_by

    if op.in_context and op.in_context.is_divided:
        divide((*_WORK, *_MEMORY, "routed_bytes"), 1, sharing.context)
    if sharing.sequence and op.tensor_block is not None:
        # A block keeps only its rank's tokens of its input, and gathers them again for the backward pass.
        whole = amounts.get("undivided_saved_bytes") or op.undivided_saved_bytes
        amounts |= {"undivided_saved_bytes": (0, 0)} if any(whole) else {}
        divide(("output_bytes", "sent_bytes") * ends_block, 1, sharing.tensor)
    elif sharing.sequence and op.in_sequence and op.in_sequence.is_divided:
        divide((*_WORK, *_MEMORY, "routed_bytes"), 1, sharing.tensor)
    if op.routed_bytes:  # What does not grow with the samples is the experts' weights and their gradients.
        divide((*_WORK, *_MEMORY), sharing.expert, 1)
    return op.model_copy(update=amounts) if amounts else op


def _local_parameter(parameter: Parameter, expert: int) -> Parameter:
    if not parameter.stacks_experts or expert == 1:
        return parameter
    return parameter.model_copy(update={"size_bytes": parameter.size_bytes // expert})


def _local_block(block: TensorBlock, context: int) -> TensorBlock:
    def divided(amount: Scaled) -> Scaled:
        return amount[0], amount[1] // context

    returned = block.returned_bytes and divided(block.returned_bytes)
    return TensorBlock(reduced_bytes=divided(block.reduced_bytes), returned_bytes=returned)
