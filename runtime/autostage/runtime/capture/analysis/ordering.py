"""Which ops must keep their relative order, so that a plan may run the others in any."""

from collections.abc import Sequence

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import USER_CODE, Program, arguments, kind

_TRUSTED = ("aten", "prims", "autostage")
"""The namespaces whose ops have a tag if they draw random numbers, and change nothing outside the graph."""


def hidden_dependencies(dataflow: Dataflow) -> list[list[int]]:
    """For each op, the earlier ones that it must follow though it does not read them.

    Up to the last write to some memory, all ops that touch it stay in sequence. That keeps the values, and
    also which of its views are live at a cut, on which the cut's legality rests.
    """
    program, latest, result = dataflow.program, dict[fx.Node | None, int](), []
    for index, op in enumerate(program.ops):
        groups = {dataflow.aliases.group(node) for node in (op, *op.all_input_nodes)}
        earlier = set()
        for group in groups & dataflow.last_write.keys():
            earlier.add(latest.get(group))
            if index <= dataflow.last_write[group]:
                latest[group] = index
        if has_side_effects(op):
            earlier.add(latest.get(None))
            latest[None] = index
        earlier.difference_update(program.index.get(source) for source in op.all_input_nodes)
        result.append(sorted(source for source in earlier if source is not None))
    return result


def dependencies(dataflow: Dataflow) -> list[list[int]]:
    """Returns, for each op, the ops that it reads and its hidden dependencies."""
    index = dataflow.program.index
    return [
        [*(index[source] for source in op.all_input_nodes if source in index), *hidden]
        for op, hidden in zip(dataflow.program.ops, hidden_dependencies(dataflow), strict=True)
    ]


def why_order_is_illegal(order: Sequence[int], cuts: Sequence[int], program: Program) -> str | None:
    """Returns why the ops cannot run in this order with chunks that start at `cuts`, or None."""
    ops, inputs = program.ops, len(program.inputs)
    if sorted(order) != list(range(len(ops))):
        return f"it does not list each of the {len(ops)} ops once"
    if list(order[:inputs]) != list(range(inputs)):
        return "it does not start with the batch"
    position = {index: at for at, index in enumerate(order)}
    for index, sources in enumerate(dependencies(Dataflow(program))):
        for source in sources:
            if position[source] > position[index]:
                return f"it runs {ops[index].name} before {ops[source].name}"
    for cut in set(cuts).difference(Dataflow(program.reordered(order)).legal_cuts):
        return f"no chunk can start at its op {cut}"
    return None


def is_custom(op: fx.Node) -> bool:
    """Whether the op runs code that is not torch's own."""
    return kind(op) in USER_CODE or getattr(op.target, "namespace", "aten") not in ("aten", "prims")


def has_side_effects(op: fx.Node) -> bool:
    """Whether the op draws random numbers, or runs code that might."""
    if kind(op) in USER_CODE or getattr(op.target, "namespace", "aten") not in _TRUSTED:
        return True
    if torch.Tag.nondeterministic_seeded not in getattr(op.target, "tags", ()):
        return False
    given = arguments(op)
    rate = given.get("p") if "dropout" in kind(op) else given.get("dropout_p", given.get("dropout"))
    return rate != 0 and given.get("train") is not False
