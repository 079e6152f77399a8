"""Which values share memory, and which ops write to it."""

import operator
from collections.abc import Iterable

from torch import fx

from autostage.runtime.capture.program import arguments, kind
from autostage.runtime.torch_private import aliased_arguments, is_aten_op, written_arguments

# Their schemas promise a new tensor, but they may hand back their input.
_MAY_RETURN_INPUT = {"dropout", "feature_dropout", "alpha_dropout", "type_as", "broadcast_tensors"}
_OPAQUE_ALIASES = {"gradient_hook"}


def written_inputs(node: fx.Node) -> list[fx.Node]:
    """Returns the inputs that the op changes in place."""
    if "writes" not in node.meta:
        node.meta["writes"] = _find_written_inputs(node)
    return node.meta["writes"]


def _find_written_inputs(node: fx.Node) -> list[fx.Node]:
    if not is_aten_op(node.target):
        return []
    written_values = written_arguments(node.target, node.args, node.kwargs)
    given = arguments(node)
    if given.get("training") or given.get("use_input_stats"):  # The norms' schemas leave this out.
        written_values += [given.get("running_mean"), given.get("running_var")]
    return [target for target in written_values if isinstance(target, fx.Node)]


class Aliases:
    """Groups the values that may share memory, as a tensor and its views do."""

    def __init__(self, nodes: Iterable[fx.Node] = ()) -> None:
        self._parent: dict[fx.Node, fx.Node] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: fx.Node) -> None:
        for source in _shared_inputs(node):
            if isinstance(source, fx.Node) and self.group(node) is not self.group(source):
                self._parent[self.group(node)] = self.group(source)

    def group(self, node: fx.Node) -> fx.Node:
        """Returns the representative of all values that may share memory with `node`."""
        while node in self._parent:
            node = self._parent[node]
        return node


def _shared_inputs(node: fx.Node) -> list[object]:
    if node.target is operator.getitem or kind(node) in _OPAQUE_ALIASES:
        return list(node.all_input_nodes)
    if kind(node) in _MAY_RETURN_INPUT:
        return list(node.all_input_nodes[: None if kind(node) == "broadcast_tensors" else 1])
    return aliased_arguments(node.target, node.args, node.kwargs) if is_aten_op(node.target) else []
