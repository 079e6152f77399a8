"""Finds a mixture's experts in their grouped form, which transformers gives to all of its mixtures.

The tokens are copied for each choice and sorted by expert. They pass two grouped products with a gate between
them, return to their order, and are summed with the routing weights.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.fusion.match import Match
from autostage.runtime.capture.fusion.patterns import FusionRules, either_way, is_cast, is_last_dim, is_op
from autostage.runtime.capture.kernels.experts import routed_experts
from autostage.runtime.capture.kernels.experts_gate import CUTS, gate_of
from autostage.runtime.capture.program import Program, arguments, kind, shape_of, value
from autostage.runtime.capture.regions import autocasts_to_bf16, grad_is_enabled
from autostage.runtime.torch_private import is_aten_op

_LARGE_EXPERTS_ELEMENTS = 2**24
"""Of one layer's experts together."""
_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
_RESHAPES = ("reshape", "view", "flatten")
_UNTAGGED_POINTWISE = ("contiguous", "hardswish", "hardtanh", "log_sigmoid", "mish", "relu6")


class _Differs(Exception):
    """The ops compute something else."""


def find_experts(program: Program, spec: JobSpec) -> Iterator[Match]:
    if not any(kind(op) in _PRODUCTS for op in program.ops):
        return
    rules = FusionRules(program)
    for op in program.ops:
        for rows, weights in either_way(op.args[0], "mul") if is_op(op, "sum") else ():
            try:
                yield _Reader(rules).match(op, rows, weights, spec)
            except _Differs:
                continue


def _require(condition: Any) -> None:
    if not condition:
        raise _Differs


class _Reader:
    """Follows one mixture's ops back from their result."""

    def __init__(self, rules: FusionRules) -> None:
        self._rules = rules
        self._inner: set[fx.Node] = set()
        """The ops on the way of the rows, which nothing else may read."""
        self._routing: set[fx.Node] = set()
        """The ops that order and count the choices. They stay if others read them."""

    def match(self, result: fx.Node, rows: Any, scales: Any, spec: JobSpec) -> Match:
        self._inner.add(result.all_input_nodes[0])
        unsorted = self._take(self._take(rows, *_RESHAPES)["self"], "index_copy_", "index_copy")
        _require(value(rows).ndim == 3 and arguments(result).get("dim") in ([1], [-2]))
        _require(not arguments(result)["keepdim"] and unsorted["dim"] == 0)
        self._take(unsorted["self"], "empty_like", "zeros_like")
        order = unsorted["index"]
        sort = self._sort_behind(order, 1)
        choices = shape_of(rows)[:2]
        chosen = self._unflattened(sort.args[0], choices)
        _require(is_op(scales, "unsqueeze") and shape_of(scales) == [*choices, 1])
        self._routing.add(scales)
        weights = self._unflattened(scales.args[0], choices)

        gated, down, down_bias = self._projection(unsorted["source"], sort)
        hidden, gate_ops = self._gate(gated)
        copies, up, up_bias = self._projection(hidden, sort)
        tokens, token_numbers = self._indexed(copies)
        _require(is_op(token_numbers, "floor_divide") and token_numbers.args == (order, choices[1]))
        self._routing |= {token_numbers, copies}
        _require(shape_of(tokens) == shape_of(result) and value(up).dtype == value(down).dtype)
        transposed = _is_transposed(up) and _is_transposed(down)
        if transposed:
            self._routing |= {up, down}
            up, down = up.all_input_nodes[0], down.all_input_nodes[0]

        self._require_one_op(result, [up, down, *filter(None, (up_bias, down_bias))])
        dtype = value(up).dtype
        if dtype == torch.float32 and autocasts_to_bf16(result, spec.training.precision == "bf16"):
            dtype = torch.bfloat16
        operands = tokens, chosen, weights, up, up_bias, down, down_bias
        args = *operands, gate_of(hidden, gate_ops), transposed, dtype, value(result).dtype
        is_large = value(up).numel() + value(down).numel() >= _LARGE_EXPERTS_ELEMENTS
        return Match(result, routed_experts, args, is_large or (spec.parallelism.expert or 1) > 1)

    def _take(self, node: Any, *kinds: str) -> dict[str, Any]:
        _require(is_op(node, *kinds))
        self._inner.add(node)
        return arguments(node)

    def _indexed(self, node: Any) -> tuple[fx.Node, fx.Node]:
        """Reads `table[index]`."""
        given = self._take(node, "index")
        _require(len(given["indices"]) == 1)
        return given["self"], given["indices"][0]

    def _sort_behind(self, node: Any, position: int) -> fx.Node:
        """Returns the sort whose values (0) or order (1) the node is."""
        _require(isinstance(node, fx.Node) and node.target is operator.getitem and node.args[1] == position)
        sort: fx.Node = node.args[0]
        _require(is_op(sort, "sort") and not arguments(sort)["descending"] and value(node).ndim == 1)
        self._routing |= {node, sort}
        return sort

    def _unflattened(self, node: Any, shape: list[Any]) -> fx.Node:
        """Returns the earliest value of this shape that the node is a reshape of."""
        chain: list[fx.Node] = [node]
        while is_op(chain[-1], *_RESHAPES) and value(chain[-1]).dtype == value(chain[-1].args[0]).dtype:
            chain.append(chain[-1].all_input_nodes[0])
        found = [at for at, link in enumerate(chain) if shape_of(link) == shape]
        _require(found)
        self._routing.update(chain[: found[-1]])
        return chain[found[-1]]

    def _projection(self, node: Any, sort: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None]:
        """Reads a grouped product with its bias, and returns its rows, its matrices and the bias."""
        bias = None
        if is_op(node, "add_", "add"):
            given = self._take(node, "add_", "add")
            bias, experts = self._indexed(given["other"])
            _require(given["alpha"] == 1 and self._sort_behind(experts, 0) is sort)
            node = given["self"]
        _require(isinstance(node, fx.Node) and kind(node) in _PRODUCTS and is_aten_op(node.target))
        rows, matrices, ends, *options = self._take(node, kind(node)).values()
        _require(not any(options) and (value(rows).ndim, value(matrices).ndim) == (2, 3))
        experts, _, outputs = shape_of(matrices)
        _require(bias is None or shape_of(bias) == [experts, outputs])
        self._require_ends(ends, sort, experts)
        return self._take(rows, kind(rows))["self"] if is_cast(rows) else rows, matrices, bias

    def _require_ends(self, ends: Any, sort: fx.Node, experts: Any) -> None:
        _require(is_op(ends, "cumsum") and is_op(counts := ends.args[0], "histc"))
        given = arguments(counts)
        _require((given["bins"], given["min"], given["max"]) == (experts, 0, experts - 1))
        counted = given["self"]
        self._routing |= {ends, counts, counted}
        _require(self._sort_behind(counted.args[0] if is_op(counted, "to") else counted, 0) is sort)

    def _gate(self, result: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
        """Returns the one value that `result` is computed from, row by row, and the ops between them."""
        ops, sources, pending = set[fx.Node](), set[fx.Node](), [result]
        while pending:
            node = pending.pop()
            if _is_projection(node):
                sources.add(node)
            elif node not in ops:
                _require(_keeps_rows_apart(node))
                ops.add(node)
                pending += node.all_input_nodes
        _require(len(sources) == 1)
        self._inner |= ops
        return sources.pop(), sorted(ops)

    def _require_one_op(self, result: fx.Node, stacked: list[fx.Node]) -> None:
        """The in-place ops among the inner ones are part of the pattern, so `may_join` is too strict."""
        rules, ops = self._rules, self._inner | {result}
        readers = (op for node in self._inner for op in rules.readers(node))
        _require(ops.issuperset(readers))
        _require(len(set(map(grad_is_enabled, ops | self._routing))) == 1)
        _require(rules.is_unchanged(self._routing) and not any(map(rules.is_written, stacked)))


def _is_transposed(matrices: fx.Node) -> bool:
    if is_op(matrices, "transpose"):
        return {arguments(matrices)[name] % 3 for name in ("dim0", "dim1")} == {1, 2}
    return is_op(matrices, "mT")


def _is_projection(node: fx.Node) -> bool:
    has_bias = is_op(node, "add_", "add") and is_op(node.args[1], "index")
    return kind(node.all_input_nodes[0] if has_bias else node) in _PRODUCTS


def _keeps_rows_apart(op: fx.Node) -> bool:
    """Whether the op may be part of a gate: it treats all rows alike, and writes and draws nothing."""
    if op.target is operator.getitem:
        return True
    if getattr(op.target, "namespace", None) != "aten" or kind(op).endswith("_") or not op.all_input_nodes:
        return False
    given, tags = arguments(op), getattr(op.target, "tags", ())
    if any(isinstance(argument, torch.device) for argument in given.values()):
        return False
    if kind(op) in CUTS:
        return is_last_dim(given["dim"], given["self"])
    is_pointwise = torch.Tag.pointwise in tags or kind(op) in _UNTAGGED_POINTWISE or is_cast(op)
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags
