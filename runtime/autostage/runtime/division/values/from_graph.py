"""Splits each named value of a traced loss into terms that a pass computes, and a formula over them.

A pass runs the ops up to where samples first meet: a sum, a mean or a maximum over them, or else the rows
themselves if they are small. Everything after that runs once, on the host, with the whole batch's terms.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import fx, nn

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import has_side_effects
from autostage.runtime.capture.analysis.side_ops import with_side_ops_early
from autostage.runtime.capture.export.lowering import count_of, divided_total, needed_ops, scaled_total
from autostage.runtime.capture.formulas import Formula, Operand, PassValues, Rule, ValueFormulas, combined
from autostage.runtime.capture.program import Program, ancestors, kind, source_of, tensors, value
from autostage.runtime.capture.sizes import symbols_in
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.division.proof.axes import SampleAxes
from autostage.runtime.division.proof.powers import numbers_of
from autostage.runtime.division.proof.propagation import SampleFlow, propagate

_EXTREMES: dict[str, Rule] = {
    **dict.fromkeys(("max", "amax", "any"), "max"),
    **dict.fromkeys(("min", "amin", "all"), "min"),
}
_READS = {"item", "_local_scalar_dense"}
_TERM_ELEMENTS = 2**16
_STEP_ELEMENTS, _EVALUATION_ELEMENTS = 2**20, 2**26
"""The largest tensor that a formula may read or make."""

aten = torch.ops.aten


class _LeftOut(Exception):
    """Raised with the reason why a value has no formula."""


def add_formulas(program: Program, layout: BatchLayout, samples: int, per_pass: bool, trains: bool) -> None:
    """Fills in `program.values`, and adds the ops that compute its terms.

    `samples` is the size of the whole batch or set. With `per_pass`, each pass's values stand by themselves.
    """
    if not (program.named or program.named_rows):
        return
    graph, own, values = program.loss.graph, set(program.ops), ValueFormulas()
    builder = _Builder(program, layout, samples, per_pass, trains)
    for name, root in program.named.items():
        try:
            values.formulas[name] = builder.formula(root)
        except _LeftOut as reason:
            values.left_out[name] = str(reason)
    values.rows = {name: builder.term(node, at_end=True) for name, node in program.named_rows.items()}
    values.terms = [node for node, _ in builder.terms]
    values.outputs = [_copy_of(node, at_end) for node, at_end in builder.terms]
    roots = [node for node in program.named.values() if isinstance(node, fx.Node)]
    ops = needed_ops(graph, program, [program.loss, *values.outputs], effects=True)
    program.values, program.ops = values, program.inputs + ops
    program.side_ops = {op for op in (*ops, *ancestors(*roots)) if op.op == "call_function"} - own
    program.forget_order()
    program.ops = list(with_side_ops_early(Dataflow(program)))
    program.forget_order()


def _copy_of(term: fx.Node, at_end: bool) -> fx.Node:
    """Adds ops that copy the term as soon as it is made, or else as the loss returns it."""
    graph, is_given = term.graph, term.op == "placeholder"
    last = graph.output_node().prev if at_end or is_given else term
    reader = next(iter(term.users)) if is_given else term
    for target in (aten.clone.default, aten.detach.default):
        with graph.inserting_after(last):
            last = term = graph.call_function(target, (term,))
        last.meta = {
            key: reader.meta[key] for key in ("nn_module_stack", "stack_trace") if key in reader.meta
        }
        last.meta["val"] = value(last.args[0])
    return last


def _ratio(total: torch.Tensor, count: torch.Tensor, floor: float, epsilon: float) -> torch.Tensor:
    return total / ((count.clamp(min=floor) if floor else count) + epsilon)


def _is_mean(op: fx.Node) -> bool:
    return op.target in (scaled_total, divided_total)


class _Builder:
    """Makes the formulas of one program, which share their terms."""

    def __init__(
        self, program: Program, layout: BatchLayout, samples: int, per_pass: bool, trains: bool
    ) -> None:
        self._program, self._per_pass, self._trains = program, per_pass, trains
        self.terms: dict[tuple[fx.Node, bool], int] = {}
        self._own, self._sizes = set(program.ops), program.sizes
        self._whole_sizes = program.sizes.values_at(samples)
        roots = [*program.counts, *(node for node in program.named.values() if isinstance(node, fx.Node))]
        self._ops = needed_ops(program.loss.graph, program, [program.loss, *roots], effects=True)
        self._dataflow = Dataflow(replace(program, ops=program.inputs + self._ops, counts=roots))
        self._axes, self._flow = SampleAxes(program.sizes), SampleFlow()
        self._rules: dict[fx.Node, Rule] = {}
        """The ops that reduce a pass's rows to a term."""
        self._late: set[fx.Node] = set()
        """The ops that need the whole batch."""
        self._pure = self._pure_ops()
        if not per_pass and program.sizes.batch_symbol is not None:
            self._flow = propagate(self._dataflow, layout.batch_dimensions)
            self._classify()

    def term(self, node: fx.Node, at_end: bool = False) -> int:
        return self.terms.setdefault((node, at_end), len(self.terms))

    def formula(self, root: fx.Node | float) -> Formula:
        if self._sizes.batch_symbol is None and not self._per_pass:
            raise _LeftOut("the model fixes its batch size, which hides it from plans that run the graph")
        if not isinstance(root, fx.Node):
            return Formula(lambda: root, [], [], per_pass=True)
        if any("_functorch" in str(getattr(op.target, "__module__", "")) for op in ancestors(root)):
            raise _LeftOut("it uses a transform of torch.func")
        if self._per_pass:
            return self._of_each_pass(root)
        tail, leaves = self._tail(root, self._late | self._pure, whole=True)
        pairs = (t for op in self._own.intersection(tail) for t in tensors(op))
        if not self._trains and any(len(self._axes.growing(tensor)) > 1 for tensor in pairs):
            return self._of_each_pass(root)  # Like the loss, it pairs the samples of each batch.
        for op in tail:
            if has_side_effects(op):
                raise _LeftOut(f"it draws noise or calls a custom function after samples meet{source_of(op)}")
            self._check_size(op, _STEP_ELEMENTS if self._trains else _EVALUATION_ELEMENTS)
        rules = {node: self._rule_of(node) for node in leaves if self._is_term(node)}
        return self._built(root, tail, leaves, rules, per_pass=False)

    def _of_each_pass(self, root: fx.Node) -> Formula:
        """Only what Python computes from `.item()` is left to the host, so that no pass waits for a GPU."""
        late = set[fx.Node]()
        for op in self._ops:
            if kind(op) in _READS or (op not in self._own and late.intersection(op.all_input_nodes)):
                late.add(op)
        if root not in late and isinstance(value(root), torch.Tensor):
            index = self.term(root, at_end=True)
            return Formula(np.ndarray.item, [lambda passes: passes[0].terms[index]], [index], per_pass=True)
        tail, leaves = self._tail(root, late, whole=False)
        rules: dict[fx.Node, Rule | None] = {node: "first" for node in leaves if self._is_term(node)}
        return self._built(root, tail, leaves, rules, per_pass=True)

    def _reads(self, op: fx.Node) -> list[fx.Node]:
        if op.target is scaled_total:
            return [cast(fx.Node, op.args[0]), count_of(op, self._program)]
        return op.all_input_nodes

    def _is_term(self, node: fx.Node) -> bool:
        return node not in self._sizes.expressions and node not in self._program.constants

    def _pure_ops(self) -> set[fx.Node]:
        """Returns the ops that follow from sizes and constants, as `arange(len(x))` does."""
        pure = set[fx.Node]()
        for op in self._ops:
            is_fixed = not (has_side_effects(op) or self._dataflow.is_written_from(op, 0))
            if is_fixed and all(node in pure or not self._is_term(node) for node in op.all_input_nodes):
                pure.add(op)
        return pure

    def _classify(self) -> None:
        flow, late, rules = self._flow, self._late, self._rules
        sized = set[fx.Node]()
        """The values that are computed with the number of samples."""
        for op in self._ops:
            reads = self._reads(op)
            reduces = op in flow.partial and any(node in flow.rows for node in reads)
            # Whatever a plan must do to get the loss's own rows right, it does.
            is_right = op in self._own and (reduces or op in flow.rows)
            if numbers_of(op, self._axes) or sized.intersection(reads):
                sized.add(op)
                late.add(op)
            elif self._is_total_of_selection(op):
                rules[op] = "sum"
            elif not is_right and (_is_mean(op) or any(n in late or n in rules for n in reads)):
                late.add(op)
            elif reduces and (is_right or op not in flow.conversions):
                rules[op] = "sum" if op in flow.sums else "mean"
            elif self._is_extreme(op):
                rules[op] = _EXTREMES[kind(op)]
            elif not is_right and (op in flow.whole or op in flow.partial or op in flow.conversions):
                late.add(op)
            for target in written_inputs(op) if op in late else ():
                members = self._dataflow.members[self._dataflow.aliases.group(target)]
                late.update(node for node in members if node in flow.rows and node.op != "placeholder")

    def _is_total_of_selection(self, op: fx.Node) -> bool:
        """Whether the op divides a sum by the width of its rows, as `MaskedMeans` does for a selection."""
        is_total = any(_is_mean(user) and user.args[0] is op for user in op.users)
        return (
            is_total
            and kind(op) == "div"
            and self._rules.get(op.all_input_nodes[0]) == "sum"
            and not any(map(self._is_term, op.all_input_nodes[1:]))
        )

    def _is_extreme(self, op: fx.Node) -> bool:
        if kind(op) not in _EXTREMES or op in self._pure or not isinstance(value(op), torch.Tensor):
            return False
        is_of_rows = len(op.all_input_nodes) == 1 and op.all_input_nodes[0] in self._flow.rows
        return is_of_rows and not self._axes.growing(value(op))

    def _tail(self, root: fx.Node, late: set[fx.Node], whole: bool) -> tuple[list[fx.Node], list[fx.Node]]:
        """Returns the ops that the host runs for a value, and what they read from elsewhere."""
        group, index = self._dataflow.aliases.group, self._dataflow.program.index
        needed, groups = {root: None}, {group(root)}
        tail, other_writes = [], list[fx.Node]()
        for op in reversed(self._ops):
            writes = groups.intersection(map(group, written_inputs(op)))
            if op not in needed and not writes:
                continue
            if op in late or not isinstance(value(op), torch.Tensor):
                tail.append(op)
                needed |= dict.fromkeys(self._reads(op) if whole else op.all_input_nodes)
                groups.update(map(group, needed))
            elif writes:
                other_writes.append(op)
        for op in other_writes:
            if any(group(node) is group(op) and index.get(node, -1) < index[op] for node in needed):
                raise _LeftOut(f"a tensor that it reads is changed in place{source_of(op)}")
        return tail[::-1], [node for node in needed if node not in tail]

    def _rule_of(self, node: fx.Node) -> Rule | None:
        """Returns how a term is combined, or None if its rows are joined."""
        flow, traced = self._flow, value(node)
        if node.op == "placeholder" and self._dataflow.is_written_from(node, 0):
            raise _LeftOut("it reads a buffer or a part of the batch that the pass changes")
        if node.op != "placeholder" and "site" not in node.meta:
            raise _LeftOut(f"it reads the result of a custom function or an assignment{source_of(node)}")
        if node in flow.rows and node not in self._rules:
            if any(symbols_in(size) - {self._sizes.batch_symbol} for size in traced.shape):
                raise _LeftOut(f"it needs all samples' rows, whose sizes vary{source_of(node)}")
            self._check_size(node, _STEP_ELEMENTS if self._trains else _EVALUATION_ELEMENTS)
            return None
        if node not in self._rules and (node in flow.partial or self._axes.growing(traced)):
            raise _LeftOut(f"its samples cannot be followed{source_of(node)}")
        self._check_size(node, _TERM_ELEMENTS)
        is_of_batch = not ancestors(node).isdisjoint(self._program.inputs)
        return self._rules.get(node, "same" if is_of_batch else "first")

    def _check_size(self, node: fx.Node, limit: int) -> None:
        for tensor in tensors(node):
            is_known = all(map(self._sizes.is_known, tensor.shape))
            if is_known and math.prod(self._sizes.shape(tensor, self._whole_sizes)) > limit:
                raise _LeftOut(f"it needs over {limit:,} numbers in one place{source_of(node)}")

    def _built(
        self,
        root: fx.Node,
        tail: list[fx.Node],
        leaves: list[fx.Node],
        rules: dict[fx.Node, Rule | None],
        per_pass: bool,
    ) -> Formula:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"operand_{at}") for at, node in enumerate(leaves)}
        for op in tail:
            if _is_mean(op) and not per_pass:
                is_counted = op.target is scaled_total
                guard: Any = self._program.guards[cast(int, op.args[2])] if is_counted else op.args[2:]
                copies[op] = graph.call_function(_ratio, (*map(copies.get, self._reads(op)), *guard))
            else:
                copies[op] = graph.node_copy(op, copies.__getitem__)
                copies[op].meta = {}
        graph.output(copies[root])
        operands = [self._term(n, rules[n]) if n in rules else self._size_or_constant(n) for n in leaves]
        function = fx.GraphModule(nn.Module(), graph).forward
        return Formula(function, operands, list(map(self.term, rules)), per_pass)

    def _term(self, node: fx.Node, rule: Rule | None) -> Operand:
        index, axis = self.term(node), self._flow.rows.get(node)

        def whole(passes: Sequence[PassValues]) -> torch.Tensor:
            terms = [each.terms[index] for each in passes]
            if rule:
                return torch.from_numpy(combined(rule, terms, [each.samples for each in passes]))
            assert axis and axis.per_sample
            outer = axis.per_sample // (axis.inner or axis.per_sample)
            runs = [torch.from_numpy(np.array(term)).unflatten(axis.dim, (outer, -1)) for term in terms]
            return torch.cat(runs, axis.dim + 1).flatten(axis.dim, axis.dim + 1)

        return whole

    def _size_or_constant(self, node: fx.Node) -> Operand:
        sizes, constants = self._sizes, self._program.constants
        if node in constants:
            return lambda _: copy.deepcopy(_on_host(constants[node]))
        size, symbol = sizes.expressions[node], sizes.batch_symbol
        if self._axes.holds_batch_size(node) and self._axes.number(node, 2) == 2 * self._axes.number(node):
            return lambda passes: sum(sizes.evaluate(size, each.sizes) for each in passes)

        def at_whole_size(passes: Sequence[PassValues]) -> Any:
            columns = zip(sizes.symbols, zip(*(each.sizes for each in passes), strict=True), strict=True)
            return sizes.evaluate(size, tuple((sum if s == symbol else max)(sized) for s, sized in columns))

        return at_whole_size


def _on_host(constant: Any) -> Any:
    return constant.cpu() if isinstance(constant, torch.Tensor) else constant
