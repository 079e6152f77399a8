"""Puts the matches' calls into a program's graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from autostage.api.resources.job import Precision
from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.export.lowering import needed_ops
from autostage.runtime.capture.fused_op import AUTOCAST, traits_of
from autostage.runtime.capture.fusion.match import Match, NewOp
from autostage.runtime.capture.program import Program, ancestors, value
from autostage.runtime.capture.regions import autocasts_to_bf16
from autostage.runtime.capture.sizes import expression

_INHERITED = ("nn_module_stack", "stack_trace", "regions")


def replace_matches(program: Program, matches: Iterable[Match], precision: Precision) -> None:
    """Each result keeps its node, so that whatever refers to it still does."""
    inserter, replaced = _Inserter(program), list[fx.Node]()
    for result, target, args, _ in sorted(matches, key=lambda match: match.result):
        replaced += result.all_input_nodes
        result.target, result.args, result.kwargs = target, inserter.before(result, args), {}
        result.meta.pop("writes", None)
        if (traits := traits_of(target)) and traits.result_dtype:
            result.meta[AUTOCAST] = value(result).dtype == torch.bfloat16
        elif traits:
            result.meta[AUTOCAST] = autocasts_to_bf16(result, precision == "bf16")
    _erase_unread(program, replaced)
    list_ops_again(program)


def list_ops_again(program: Program) -> None:
    program.ops = program.inputs + needed_ops(program.loss.graph, program, [program.loss], effects=True)
    program.forget_order()


class _Inserter:
    """Makes nodes of the `NewOp`s and the symbolic sizes in a call's arguments."""

    def __init__(self, program: Program) -> None:
        self._program, self._graph = program, program.loss.graph
        self._made: dict[NewOp, fx.Node] = {}
        self._sizes = {size: node for node, size in reversed(program.sizes.expressions.items())}

    def before(self, reader: fx.Node, args: Any) -> Any:
        return fx.node.map_aggregate(args, lambda argument: self._node(reader, argument))

    def _node(self, reader: fx.Node, argument: Any) -> Any:
        if isinstance(argument, torch.SymInt):
            return self._size(reader, argument)
        if isinstance(argument, fx.Node) and argument > reader:  # Its finder saw that it may run earlier.
            for late in sorted(node for node in ancestors(argument) if node > reader):
                reader.prepend(late)
        if not isinstance(argument, NewOp):
            return argument
        if argument not in self._made:
            args = self.before(reader, argument.args)
            with self._graph.inserting_before(reader):
                node = self._made[argument] = self._graph.call_function(argument.target, args)
            meta = {key: reader.meta.get(key) for key in _INHERITED} | argument.meta
            node.meta = {key: entry for key, entry in meta.items() if entry is not None}
            node.meta["val"] = argument.value
        return self._made[argument]

    def _size(self, reader: fx.Node, size: torch.SymInt) -> Any:
        formula = expression(size)
        if formula.is_number:
            return int(formula)
        if not self._program.sizes.is_known(size):
            return -1  # Only reshapes are given sizes, and at most one of them depends on the data.
        if formula not in self._sizes or self._sizes[formula] > reader:
            with self._graph.inserting_before(reader):
                node = self._sizes[formula] = self._graph.create_node("call_function", int, name="size")
            node.meta["val"], self._program.sizes.expressions[node] = size, formula
        return self._sizes[formula]


def _erase_unread(program: Program, pending: list[fx.Node]) -> None:
    """Erases the replaced ops, which the analyses would still count among their operands' readers."""
    kept = {*program.counts, *program.sizes.expressions}
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node.users or node in kept or written_inputs(node)):
            kept.add(node)
            pending += node.all_input_nodes
            node.graph.erase_node(node)
