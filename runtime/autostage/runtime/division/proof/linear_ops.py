"""The ops through which a mean over the parts of a batch can be taken afterwards."""

from collections.abc import Collection

from torch import fx

from autostage.runtime.capture.program import arguments, tensors
from autostage.runtime.division.proof.op_dims import CASTS, PRODUCTS, RESHAPES, VIEWS, base_name
from autostage.runtime.torch_private import tree_leaves

ADDING = frozenset({"add", "sub", "rsub", "cat", "stack", "copy", "fill"})
"""The ops that are affine in all their operands together."""
MULTIPLYING = frozenset({"mul", "multiply", *PRODUCTS - {"addmm", "baddbmm"}})
DIVIDING = frozenset({"div", "divide", "true_divide", "truediv", "divided_total"})
LINEAR = frozenset(
    {"neg", "sum", "mean", "select", "slice", "narrow", "split", "chunk", "unbind", "index", "index_select"}
    | {"gather", "diagonal", "trace", "flip", "roll", "repeat", "cumsum", "tril", "triu", "scaled_total"}
    | RESHAPES
    | VIEWS
)
"""The ops that are linear in their first operand."""


def is_affine_in(op: fx.Node, operands: Collection[fx.Node]) -> bool:
    name = base_name(op)
    places = [at for at, leaf in enumerate(tree_leaves((op.args, op.kwargs))) if _is_among(leaf, operands)]
    if not tensors(op) or any(str(tensor.dtype) == "torch.bool" for tensor in tensors(op)):
        return False
    if name in ADDING:
        return True
    if name in MULTIPLYING:
        return len(places) == 1
    if name in DIVIDING:
        return places == [0] and arguments(op).get("rounding_mode") is None
    if name in CASTS:
        return tensors(op)[0].is_floating_point() or not tensors(op.all_input_nodes[0])[0].is_floating_point()
    if name == "where":
        return 0 not in places
    return name in LINEAR and places == [0]


def _is_among(leaf: object, nodes: Collection[fx.Node]) -> bool:
    return isinstance(leaf, fx.Node) and leaf in nodes
