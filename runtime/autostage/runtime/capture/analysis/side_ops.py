"""Places the ops that only logged values need, so that they add little to what crosses a cut."""

from collections.abc import Sequence

from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import has_side_effects


def with_side_ops_early(dataflow: Dataflow) -> Sequence[fx.Node]:
    """Returns the ops with each side op right after the last of the loss's own ops that it depends on.

    A loss usually computes its values last, which would carry their operands to the last stage. A side op
    follows the reader of a weight too, and one that reads only the batch waits for its own first reader.
    """
    program, group = dataflow.program, dataflow.aliases.group
    after: dict[fx.Node, int] = {}
    """For a side op, the index of the op that it follows."""
    latest: dict[fx.Node, int] = {}
    """The last use so far of each weight, and of each group of values that is written to."""
    floating: list[fx.Node] = []
    own = start = len(program.inputs) - 1
    for index, op in list(enumerate(program.ops))[start + 1 :]:
        written = {group(node) for node in (op, *op.all_input_nodes)} & dataflow.last_write.keys()
        held = written | {node for node in op.all_input_nodes if node in program.state}
        if op not in program.side_ops:
            after[op] = own = index
            latest |= dict.fromkeys(held, index)
            continue
        bounds = [after[node] for node in op.all_input_nodes if node in after]
        bounds += [latest[node] for node in held if node in latest] + [own] * has_side_effects(op)
        after[op] = max(bounds, default=start)
        latest |= dict.fromkeys(written, after[op])
        if after[op] == start and not written:
            floating.append(op)
    for op in reversed(floating):
        readers = min((after[user] for user in op.users if user in after), default=start)
        after[op] = min(readers, program.index[op])
    return sorted(program.ops, key=lambda op: (after.get(op, -1), op in program.side_ops))
