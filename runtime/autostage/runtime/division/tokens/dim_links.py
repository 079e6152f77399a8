"""Which dimension of an op's result each dimension of its operands runs along."""

from torch import fx

from autostage.runtime.capture.program import ATTENTION_MASK, RECURRENT, arguments, shape_of, tensors, value
from autostage.runtime.division.proof.op_dims import (
    CASTS,
    CLASS_LOSSES,
    PAIR_LOSSES,
    across,
    base_name,
    einsum_letters,
    is_elementwise,
)
from autostage.runtime.division.proof.row_rules import MEAN, SUM, is_histogram, named_operands

Links = list[tuple[fx.Node, list[int | None]]]
"""For each dimension of each operand: the result's dimension, a negative label if the op adds up along it,
or None if it combines elements in any other way."""

_UNLINKED = {
    *("cdist", "ctc_loss", "searchsorted", "embedding_bag", "linalg_solve", "prelu", "quantile", "stft"),
    *("feature_dropout", "feature_alpha_dropout", "repeat", "tile", "mv", "dot", "vdot", "diag_embed"),
    *("select_scatter", ATTENTION_MASK, *RECURRENT),
}
"""Their dimensions do not line up in the usual way, or one random number serves all tokens."""
_BROADCAST_FIRST = {"cosine_similarity", "linalg_vecdot", "linalg_cross"}
"""Their `dim` counts the dimensions of the operands once these are broadcast."""
_ADD_A_LAST_DIM = {"embedding", "one_hot", "view_as_real"}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm"}


def operands_of(op: fx.Node) -> list[fx.Node]:
    """Returns the op's tensor inputs, without those that give only a dtype, a device or a shape."""
    nodes, name = [node for node in op.all_input_nodes if tensors(node)], base_name(op)
    if name.startswith("new_"):
        return []
    return nodes[:1] if name in CASTS or name in ("view_as", "reshape_as", "expand_as") else nodes


def links_of(op: fx.Node) -> Links | None:
    """Returns None for an op of which nothing is known. Reshapes have a rule of their own."""
    name, results, operands = base_name(op), tensors(op), operands_of(op)
    if not results or not operands or name in _UNLINKED or len({result.ndim for result in results}) > 1:
        return None
    ndim, first = results[0].ndim, operands[0]
    if name == "getitem":
        return [(first, list(range(ndim)))]
    if not all(hasattr(value(node), "ndim") for node in operands):
        return None
    if name in _BROADCAST_FIRST and len({value(node).ndim for node in operands}) > 1:
        return None
    if getattr(op.target, "namespace", None) == "aten":
        if (order := _order_of_dims(op, value(first).ndim)) is not None:
            return [(first, order)]
        if (links := _special_links(op, name, ndim)) is not None:
            return links
    return _links_of_free_dims(op, operands, ndim)


def adds_up_positions(op: fx.Node) -> bool:
    """Whether the op is a loss that gives the sum or the mean of what it computes for each position."""
    name = base_name(op)
    reductions = (SUM,) if name in CLASS_LOSSES else (MEAN, SUM) if name in PAIR_LOSSES else ()
    return bool(reductions) and arguments(op).get("reduction") in reductions


def _order_of_dims(op: fx.Node, ndim: int) -> list[int | None] | None:
    """Returns where each dimension goes, if the op only renumbers them."""
    name, order = base_name(op), list(range(ndim))
    if name == "permute":
        order = [dim % ndim for dim in arguments(op)["dims"]]
    elif name in ("t", "numpy_T"):
        order.reverse()
    elif name in ("transpose", "swapaxes", "swapdims", "mT"):
        one, other = list(arguments(op).values())[1:] or (-2, -1)
        order[one], order[other] = order[other], order[one]
    elif name in ("movedim", "moveaxis"):
        _, source, destination = arguments(op).values()
        if not isinstance(source, int):
            return [None] * ndim
        order.insert(destination % ndim, order.pop(source))
    else:
        return None
    return [order.index(dim) for dim in range(ndim)]


def _special_links(op: fx.Node, name: str, ndim: int) -> Links | None:
    given = arguments(op)
    if given.get("scale_grad_by_freq"):  # An embedding that counts each id among all tokens.
        return []
    if name in _ADD_A_LAST_DIM:
        return [(given["indices" if name == "embedding" else "self"], list(range(ndim - 1)))]
    if name == "view_as_complex":
        return [(given["self"], [*range(ndim), None])]
    if name == "cat" and len(filled := [node for node in given["tensors"] if shape_of(node) != [0]]) == 1:
        return [(filled[0], list(range(ndim)))]  # as onto an empty key-value cache
    if name == "stack":
        return [(node, [d for d in range(ndim) if d != given["dim"] % ndim]) for node in given["tensors"]]
    if name in ("sum", "mean", "nansum"):
        before = value(given["self"]).ndim
        added = {dim % max(before, 1) for dim in given.get("dim") or range(before)}
        places = (d if given.get("keepdim") else d - sum(a < d for a in added) for d in range(before))
        return [(given["self"], [-1 - d if d in added else at for d, at in enumerate(places)])]
    if is_histogram(op):
        counted = (
            [given["self"]] if name == "histc" else [given["index"], given.get("src") or given["source"]]
        )
        return [(node, [-1 - dim for dim in range(value(node).ndim)]) for node in counted]
    if name in _PRODUCTS:
        return _links_of_product(op, ndim)
    if name == "einsum":
        return _links_of_einsum(given["equation"], given["tensors"], ndim)
    return None


def _links_of_product(op: fx.Node, ndim: int) -> Links:
    *added, left, right = (node for node in arguments(op).values() if node in operands_of(op))
    if min(value(left).ndim, value(right).ndim) < 2:
        return []

    def aligned(node: fx.Node, *last: int | None) -> tuple[fx.Node, list[int | None]]:
        return node, [*range(ndim - value(node).ndim, ndim - len(last)), *last]

    return [*map(aligned, added), aligned(left, ndim - 2, None), aligned(right, None, ndim - 1)]


def _links_of_einsum(equation: str, operands: list[fx.Node], ndim: int) -> Links:
    output = equation.replace(" ", "").partition("->")[2]
    output = output.replace("...", "." * (ndim - len(output) + 3))
    links: Links = []
    for at, node in enumerate(operands):
        letters = einsum_letters(equation, at, value(node).ndim)
        kept: list[int | None] = [output.index(each) if each in output else None for each in letters]
        dots = [dim for dim, letter in enumerate(letters) if letter == "."]
        for back, dim in enumerate(reversed(dots) if "." in output else ()):
            kept[dim] = output.rindex(".") - back
        links.append((node, kept))
    return links


def _links_of_free_dims(op: fx.Node, operands: list[fx.Node], ndim: int) -> Links | None:
    """Lines up, from the right, the dimensions along which the op combines nothing."""
    if (combined := across(op)) is None:
        return None
    free: list[tuple[fx.Node, list[int]]] = []
    for argument, node in named_operands(op):
        if node in operands and (own := value(node).ndim) and shape_of(node) != [0]:
            taken = {dim % own for dim in combined(argument, own)}
            free.append((node, [dim for dim in range(own) if dim not in taken]))
    if not free:
        return []
    main, main_dims = max(free, key=lambda each: len(each[1]))
    if adds_up_positions(op):
        labels = list(range(-len(main_dims), 0))
    elif is_elementwise(op) or len(main_dims) == ndim:
        labels = list(range(ndim))
    elif value(main).ndim == ndim:
        labels = main_dims
    else:
        return None
    return [
        (node, list(map(dict(zip(dims[::-1], labels[::-1], strict=False)).get, range(value(node).ndim))))
        for node, dims in free
    ]
