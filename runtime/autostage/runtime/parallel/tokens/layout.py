"""`TokenLayout`: this rank's tokens of each value of a program, for a micro-batch's sizes."""

from functools import lru_cache, partial
from typing import Any

from torch import fx

from autostage.runtime.capture.program import Program, tensors
from autostage.runtime.capture.sizes import SizeValues, expression
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.tokens.axis import TokenAxis, quotient
from autostage.runtime.division.tokens.flow import Level, TokenFlow
from autostage.runtime.parallel.chunks.fragments import size_node
from autostage.runtime.parallel.tokens.group import TokenGroup
from autostage.runtime.parallel.tokens.parts import (
    TokenSplit,
    context_spans,
    count,
    even_runs,
    local_window,
    within,
)


class TokenLayout:
    """Places the tokens on the ranks. It tells the program's sizes, so that cuts carry the local shapes."""

    def __init__(self, program: Program, flow: TokenFlow, parallel: ParallelContext) -> None:
        self.flow, self._sizes = flow, program.sizes
        self.context, self.tensor = (
            TokenGroup(parallel, is_context=True),
            TokenGroup(parallel, is_context=False),
        )
        self.groups = {
            level: group
            for level, group in ((Level.CONTEXT, self.context), (Level.SEQUENCE, self.tensor))
            if group.size > 1
        }
        """The group that divides the tokens at each level, unless it is this rank alone."""
        self._zigzag = parallel.plan.context_exchange == "ring" or not flow.attentions
        self._split = lru_cache(maxsize=4096)(self._new_split)
        self._nodes: dict[tuple[object, ...], fx.Node] = {}
        for node in flow.divided:
            if axis := flow.axis(node):
                program.sizes.parts[node] = axis.dim, partial(self._own_size, node, axis)

    def split_node(self, graph: fx.Graph, node: fx.Node, axis: TokenAxis, level: Level) -> fx.Node:
        """Returns an argument of the graph: the `TokenSplit` that takes the value down to this level."""
        key = axis, _outer(node, axis), level
        if (graph, *key) not in self._nodes:
            self._nodes[graph, *key] = size_node(graph, partial(self._split, *key))
        return self._nodes[graph, *key]

    def own_places(self, axis: TokenAxis, level: Level, values: SizeValues) -> range:
        """Returns the places of the tokens that are not trimmed, among this rank's of the whole sequence."""
        length = self._sizes.evaluate(axis.length, values)
        spans = context_spans(length, self.context.size, self._zigzag)[self.context.index]
        places = local_window(spans, _window(axis, length))
        if level == Level.SEQUENCE:
            return local_window((even_runs(count(spans), self.tensor.size)[self.tensor.index],), places)
        return places

    def _own_size(self, node: fx.Node, axis: TokenAxis, values: SizeValues) -> int:
        tokens = len(self.own_places(axis, self.flow.level_of_value(node), values))
        return int(self._sizes.evaluate(_outer(node, axis) * axis.inner, values)) * tokens

    def _new_split(self, axis: TokenAxis, outer: object, level: Level, values: SizeValues) -> TokenSplit:
        length, before, after = (
            self._sizes.evaluate(size, values) for size in (axis.length, outer, axis.inner)
        )
        spans, window = context_spans(length, self.context.size, self._zigzag), _window(axis, length)
        if level == Level.SEQUENCE:
            own = spans[self.context.index]
            spans = tuple((run,) for run in even_runs(count(own), self.tensor.size))
            window = local_window(own, window)
        return TokenSplit(axis.dim, before, after, tuple(within(each, window) for each in spans))


def _window(axis: TokenAxis, length: int) -> range:
    return range(axis.trimmed[0], length - axis.trimmed[1])


def _outer(node: fx.Node, axis: TokenAxis) -> Any:
    return quotient(expression(tensors(node)[0].shape[axis.dim]), axis.tokens * axis.inner)
