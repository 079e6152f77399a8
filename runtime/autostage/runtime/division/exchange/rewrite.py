"""Puts the factors and exchanges that `propagation` asks for into a program's fragments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.lowering import count_of
from autostage.runtime.capture.program import arguments, kind
from autostage.runtime.division.exchange.batch_norm import synced_batch_norm
from autostage.runtime.division.exchange.collectives import ReplicaGroup
from autostage.runtime.division.proof.axes import SampleAxes
from autostage.runtime.division.proof.powers import numbers_of
from autostage.runtime.division.proof.propagation import Conversion, ConversionKind, SampleFlow


def scaling(loss: fx.Node, factor: float) -> Callable[[fx.Node, fx.Node], fx.Node]:
    """A `Rewrite` that multiplies the loss."""
    return lambda op, copied: _times(copied, factor) if op is loss else copied


def syncing(norms: set[fx.Node], replicas: ReplicaGroup) -> Callable[[fx.Node, fx.Node], fx.Node]:
    """A `Rewrite` that gives these BatchNorm ops the statistics of all replicas."""

    def rewrite(op: fx.Node, copied: fx.Node) -> fx.Node:
        if op in norms:
            given = arguments(copied)
            names = ("input", "weight", "bias", "running_mean", "running_var", "momentum", "eps")
            copied.args, copied.kwargs = tuple(given[name] for name in names), {}
            copied.target = _named("synced_batch_norm", partial(synced_batch_norm, replicas))
        return copied

    return rewrite


class WholeBatchRewrite:
    """A `Rewrite` that makes the passes' losses and gradients average to those of the whole batch."""

    def __init__(
        self, dataflow: Dataflow, flow: SampleFlow, size: int, parts: int, replicas: ReplicaGroup | None
    ) -> None:
        """Prepares for `parts` passes of `size` samples each. It changes the sizes in the program."""
        self._program, self._flow = dataflow.program, flow
        self._size, self._parts, self._replicas = size, parts, replicas
        axes, sizes = SampleAxes(self._program.sizes), self._program.sizes
        for op in self._program.ops:
            counted = (
                filter(axes.holds_batch_size, op.all_input_nodes)
                if op in flow.whole
                else numbers_of(op, axes)
            )
            for number in set(counted):
                with op.graph.inserting_before(op):
                    whole = op.graph.create_node("call_function", int, name="whole_batch")
                whole.meta["val"] = number.meta["val"]
                sizes.expressions[whole] = sizes.expressions[number].subs(sizes.batch_symbol, size * parts)
                op.replace_input_with(number, whole)

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        flow = self._flow
        if op in flow.conversions:
            local = dict(zip(op.all_input_nodes, copied.all_input_nodes, strict=True))
            for source, conversions in flow.conversions[op].items():
                converted = local[source]
                with copied.graph.inserting_before(copied):
                    for conversion in conversions:
                        converted = copied.graph.call_function(self._converter(conversion), (converted,))
                copied.replace_input_with(local[source], converted)
        if op in flow.sums:
            return _times(copied, self._parts)
        if kind(op) == "scaled_total" and count_of(op, self._program) in flow.partial:
            return _times(copied, 1 / self._parts)  # Its scale expects a total that was not multiplied.
        return copied

    def _converter(self, conversion: Conversion) -> Callable[[torch.Tensor], torch.Tensor]:
        replicas = self._replicas
        assert replicas
        conversion_kind, axis = conversion.kind, conversion.axis
        function: Callable[..., torch.Tensor] = replicas.average
        if axis:
            function = partial(
                replicas.gather if conversion_kind is ConversionKind.GATHER else replicas.own_rows, axis=axis
            )
        elif conversion_kind is ConversionKind.OFFSET:
            function = partial(torch.add, other=replicas.index * self._size)
        return _named(conversion_kind.name.lower(), function)


def _times(node: fx.Node, factor: float) -> fx.Node:
    return node.graph.call_function(torch.mul, (node, factor))


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function under `name`, since fx writes a function's name into the code that it generates."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = call.__qualname__ = name
    return call
