"""Rewrites a program's ops to run on a rank's own tokens, as the `TokenFlow` says."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import ShardedDim
from autostage.runtime.capture.program import arguments, kind, shape_of, value
from autostage.runtime.division.proof.op_dims import PAIR_LOSSES, base_name
from autostage.runtime.division.proof.row_rules import MEAN, SUM
from autostage.runtime.division.tokens.axis import TokenAxis, quotient
from autostage.runtime.division.tokens.dim_links import operands_of
from autostage.runtime.division.tokens.flow import Level
from autostage.runtime.division.tokens.rules import FILLS, RESHAPING
from autostage.runtime.parallel.chunks.fragments import calling, size_node
from autostage.runtime.parallel.tokens.layout import TokenLayout
from autostage.runtime.torch_private import tree_map_only

aten = torch.ops.aten
_EXPANSIONS = {"expand", "expand_as", "broadcast_to"}
_WITHOUT_SIZES = {"flatten", "ravel", "unsqueeze"}


class OwnTokens:
    """An `OperandRewrite` that gathers or cuts each operand to the tokens that its op works on.

    As a `Rewrite` it comes after those that divide weights, and corrects the ops' sizes and sums.
    """

    def __init__(
        self,
        dataflow: Dataflow,
        layout: TokenLayout,
        shards: Mapping[fx.Node, ShardedDim],
        left_divided: Mapping[fx.Node, fx.Node],
    ) -> None:
        """`shards` are the tensor blocks' values. `left_divided` maps ops to an operand that they gather."""
        self._dataflow, self._program = dataflow, dataflow.program
        self._layout, self._flow = layout, layout.flow
        self._shards, self._left_divided = shards, left_divided
        self._converted: dict[tuple[object, ...], fx.Node] = {}
        self.partial_weights = {weight for weight in self._program.trainable if self._is_partial(weight)}
        """The weights whose gradients the tensor group adds up once a step."""

    def operand(self, op: fx.Node, source: fx.Node, local: fx.Node) -> fx.Node:
        flow, dataflow = self._flow, self._dataflow
        if not (op in flow.divided or source in flow.divided) or source not in operands_of(op):
            return local
        if self._left_divided.get(op) is source:
            return local
        route, wanted = (
            flow.route(op, source),
            flow.divided[op].reads.get(source) if op in flow.divided else None,
        )
        is_shared = self._is_shared(op, source)
        if len(set(route)) == 1 and not is_shared:
            return local
        # A write may come between two readers.
        key = local, route, wanted, is_shared, op if dataflow.is_written_from(source, 0) else None
        if key not in self._converted:
            converted = self._convert(source, local, route, wanted)
            if is_shared:
                converted = calling(self._layout.tensor.with_complete_gradient, converted)
            self._converted[key] = converted
        return self._converted[key]

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        divided, name = self._flow.divided.get(op), base_name(op)
        if divided is None:
            if _has_own_backward(op) and Level.CONTEXT in self._layout.groups:
                # Its backward pass need not be linear, so it must not get one rank's term of the gradient.
                _then(copied, self._with_complete_gradients)
        elif divided.result is None:
            self._add_up(op, copied)
        elif name in (RESHAPING - _WITHOUT_SIZES) | _EXPANSIONS:
            self._resize(op, copied, divided.result)
        elif name.removeprefix("new_") in FILLS:
            at = int(name.startswith("new_"))
            sizes = list(arguments(copied)["size"])
            sizes[divided.result.dim] = size_node(copied.graph, self._program.sizes.parts[op][1])
            copied.update_arg(at, sizes)
        elif name == "slice" and arguments(op)["dim"] % value(op).ndim == divided.result.dim:
            self._trim(op, copied, divided.result, *divided.reads.values())
        elif any(n in self._program.trainable and self._is_shared(op, n) for n in op.all_input_nodes):
            _then(copied, lambda result: result)  # Only autograd can reach the weight behind its copy.
        return copied

    def _is_partial(self, weight: fx.Node) -> bool:
        flow, needs_grad = self._flow, self._dataflow.needs_grad
        readers = [op for op in weight.users if op in needs_grad]
        return bool(readers) and all(
            (op in flow.in_sequence and weight not in flow.divided[op].reads)
            or (op in flow.scattered and value(weight).ndim == 1)  # The bias is added to the sum's parts.
            for op in readers
        )

    def _is_shared(self, op: fx.Node, source: fx.Node) -> bool:
        """Whether all of a tensor group read the whole operand, each for its own tokens."""
        flow, needs_grad = self._flow, self._dataflow.needs_grad
        is_bias = op in flow.scattered and source in self._program.state and value(source).ndim == 1
        return (
            (is_bias or (op in flow.in_sequence and source not in flow.divided[op].reads))
            and op in needs_grad
            and source in needs_grad
            and source not in self.partial_weights
        )

    def _convert(
        self, source: fx.Node, local: fx.Node, route: tuple[Level, Level, Level], wanted: TokenAxis | None
    ) -> fx.Node:
        layout, (start, lowest, end), held = self._layout, route, self._flow.axis(source)
        for level, group in reversed(layout.groups.items()):
            if held and lowest < level <= start:
                local = calling(group.gather, local, layout.split_node(local.graph, source, held, level))
        for level, group in layout.groups.items():
            if wanted and lowest < level <= end:
                local = calling(group.cut, local, layout.split_node(local.graph, source, wanted, level))
        return local

    def _resize(self, op: fx.Node, copied: fx.Node, axis: TokenAxis) -> None:
        """Gives all sizes but that of the tokens, which then suits any number of them, even none."""
        shape = shape_of(op)
        if op in self._shards:
            shape[self._shards[op].dimension] //= self._layout.tensor.size
        shape[axis.dim] = -1
        name, is_view = base_name(op), self._dataflow.is_written_from(op, 0) and base_name(op) != "reshape"
        target = aten.expand if name in _EXPANSIONS else aten.view if is_view else aten.reshape
        sizes = [self._size(copied.graph, size) for size in shape]
        copied.target, copied.args, copied.kwargs = target.default, (copied.args[0], sizes), {}

    def _trim(self, op: fx.Node, copied: fx.Node, after: TokenAxis, before: TokenAxis) -> None:
        own_places = partial(self._layout.own_places, level=self._flow.level_of_op(op))

        def border(values: tuple[int, ...], name: str) -> int:
            return int(
                getattr(own_places(after, values=values), name) - own_places(before, values=values).start
            )

        borders = [
            size_node(copied.graph, partial(border, name=name))
            for name in ("start", "stop")
            if after != before
        ]
        copied.args, copied.kwargs = (copied.args[0], after.dim, *borders), {}

    def _add_up(self, op: fx.Node, copied: fx.Node) -> None:
        groups = [
            group for level, group in self._layout.groups.items() if level <= self._flow.level_of_op(op)
        ]
        name, given, terms = base_name(op), arguments(copied), 1
        if name == "mean":  # A rank may have no tokens to take a mean of.
            terms = quotient(math.prod(shape_of(op.all_input_nodes[0])), math.prod(shape_of(op)))
            copied.target, copied.kwargs = aten.sum.dim_IntList, {"dtype": value(op).dtype}
            copied.args = given["self"], given.get("dim"), given.get("keepdim", False)
        elif name in PAIR_LOSSES and given["reduction"] == MEAN:
            shapes = [shape_of(node)[::-1] for node in operands_of(op)]
            sizes = (
                [shape[at] for shape in shapes if at < len(shape)] for at in range(max(map(len, shapes)))
            )
            terms = math.prod(next((size for size in each if size != 1), 1) for each in sizes)
            copied.args, copied.kwargs = tuple((given | {"reduction": SUM}).values()), {}
        target = copied.target
        assert callable(target)

        def over_all_tokens(count: int, *args: Any, **kwargs: Any) -> torch.Tensor:
            total: torch.Tensor = target(*args, **kwargs)
            for group in reversed(groups):
                total = group.add_up(total)
            return total if count == 1 else total / count

        copied.target, copied.args = over_all_tokens, (self._size(copied.graph, terms), *copied.args)

    def _with_complete_gradients(self, results: Any) -> Any:
        def completed(tensor: torch.Tensor) -> torch.Tensor:
            return self._layout.context.with_complete_gradient(tensor) if tensor.requires_grad else tensor

        return tree_map_only(torch.Tensor, completed, results)

    def _size(self, graph: fx.Graph, size: Any) -> int | fx.Node:
        if not getattr(size, "free_symbols", None):
            return int(size)
        if (graph, size) not in self._converted:
            self._converted[graph, size] = size_node(graph, partial(self._program.sizes.evaluate, size))
        return self._converted[graph, size]


def _has_own_backward(op: fx.Node) -> bool:
    """Whether it is an autograd function, or an op that was defined with `torch.library`."""
    return kind(op) == "autograd_function" or getattr(op.target, "namespace", "aten") not in ("aten", "prims")


def _then(copied: fx.Node, finish: Callable[[Any], Any]) -> None:
    target = copied.target
    assert callable(target)

    def finished(*args: Any, **kwargs: Any) -> Any:
        return finish(target(*args, **kwargs))

    copied.target = finished
