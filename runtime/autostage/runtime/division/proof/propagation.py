"""Follows the samples through a program, and finds what passes over parts of a batch must exchange.

Each value of such a pass is one of three things:

- *rows*: this part's rows of the whole batch's value;
- *partial*: a term whose mean over the parts is the whole batch's value;
- *shared*: the whole batch's value itself, the same in every part.

An op that is known to keep rows apart, or to be affine in partial terms, runs as it is. Any other gets
its operands shared first, which only replicas that run at the same time can do.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import has_side_effects
from autostage.runtime.capture.export.lowering import needed_ops
from autostage.runtime.capture.program import (
    ATTENTION_MASK,
    USER_CODE,
    Program,
    ancestors,
    arguments,
    is_training_norm,
    kind,
    source_of,
    tensors,
    value,
)
from autostage.runtime.data.layout import BatchDimensions
from autostage.runtime.division.proof.axes import SAMPLES, SampleAxes, SampleAxis
from autostage.runtime.division.proof.linear_ops import is_affine_in
from autostage.runtime.division.proof.op_dims import CASTS, RESHAPES, VIEWS, base_name, is_elementwise
from autostage.runtime.division.proof.row_rules import RowEffect, RowsKept, effect_on_rows, is_histogram

_UNIFORM = {"zeros", "ones", "empty", "full", "rand", "randn", "randint", "expand", "broadcast_to"}
"""The ops whose rows are all equal, or drawn from one distribution."""
_COMPARISONS = {"lt", "le", "gt", "ge", "clamp", "clamp_max", "minimum"}
_STATISTIC = "a statistic of the batch is applied to each sample"
_PLACE = "a sample's result depends on its place in the batch"
SIZE_ARGUMENTS = {"size", "shape", "sizes", "repeats", "start", "end", "length", "split_size", "split_sizes"}


class ConversionKind(Enum):
    """How an operand is changed before an op reads it."""

    GATHER = auto()
    AVERAGE = auto()
    OWN_ROWS = auto()
    OFFSET = auto()
    """From `arange(batch size)` to the samples' positions in the whole batch."""


@dataclass
class Conversion:
    """One change to an operand before an op reads it, such as gathering all replicas' rows."""

    kind: ConversionKind
    axis: SampleAxis | None = None


@dataclass
class Coupling:
    """An op through which one sample's result may depend on other samples."""

    op: fx.Node
    what: str
    is_certain: bool
    """False where the op is only not known to keep samples apart."""

    def __str__(self) -> str:
        return self.what + source_of(self.op)


@dataclass
class SampleFlow:
    """How the samples flow through a program: the kind of each value, and the exchanges that it needs."""

    rows: dict[fx.Node, SampleAxis] = field(default_factory=dict)
    partial: set[fx.Node] = field(default_factory=set)
    whole: set[fx.Node] = field(default_factory=set)
    """The ops that every replica runs on the whole batch."""
    sums: set[fx.Node] = field(default_factory=set)
    """The ops that add rows up. Times the number of parts, they are partial."""
    norms: set[fx.Node] = field(default_factory=set)
    """The BatchNorm ops that normalise over rows."""
    conversions: dict[fx.Node, dict[fx.Node, list[Conversion]]] = field(default_factory=dict)
    """The conversions to insert, by op and then by operand."""
    couplings: list[Coupling] = field(default_factory=list)
    obstacle: str | None = None
    """Why replicas could not make these exchanges."""


def propagate(dataflow: Dataflow, batch_dimensions: BatchDimensions) -> SampleFlow:
    """Follows the samples through a program, whose batch size must be symbolic."""
    program = dataflow.program
    ops = needed_ops(program.loss.graph, program, [program.loss, *program.counts], effects=True)
    return _flow_through(dataflow, batch_dimensions, ops)


def non_additive_counts(program: Program, batch_dimensions: BatchDimensions) -> set[fx.Node]:
    """Returns the counts whose value for the batch is not the sum of its parts', as a count of pairs."""
    if not program.counts or program.sizes.batch_symbol is None:
        return set()
    ops = needed_ops(program.loss.graph, program, program.counts, effects=False)
    flow = _flow_through(Dataflow(program), batch_dimensions, ops)
    coupled = {coupling.op for coupling in flow.couplings} | flow.whole
    axes, additive = SampleAxes(program.sizes), set(flow.sums)
    coupled |= {op for op in ops if any(map(axes.holds_batch_size, op.args)) and is_elementwise(op)}
    for op in ops:
        terms = op.args[:2] if base_name(op) == "add" else op.args[:1]
        keeps_sums = base_name(op) in {"add", "sum", "select"} | CASTS | VIEWS | RESHAPES
        if op in flow.partial and keeps_sums and all(term in additive or term == 0 for term in terms):
            additive.add(op)
    return {n for n in program.counts if n not in additive or not coupled.isdisjoint(ancestors(n))}


def _flow_through(dataflow: Dataflow, batch_dimensions: BatchDimensions, ops: list[fx.Node]) -> SampleFlow:
    """Returns the flow through the ops.

    With several rows for a sample, `arange(number of rows)` counts as rows only if it just picks each row's
    own entry, since no offset gives the whole batch's numbers. Its uses show that, so it may take two tries.
    """
    whole_ranges: set[fx.Node] = set()
    while (tried := _Propagation(dataflow, batch_dimensions, ops, whole_ranges)).misused_ranges:
        whole_ranges |= tried.misused_ranges
    return tried.flow


class _Propagation:
    """Visits the ops in order, and fills in a `SampleFlow`."""

    def __init__(
        self,
        dataflow: Dataflow,
        batch_dimensions: BatchDimensions,
        ops: list[fx.Node],
        whole_ranges: set[fx.Node],
    ) -> None:
        self._dataflow, self._program = dataflow, dataflow.program
        self._axes, self.flow = SampleAxes(self._program.sizes), SampleFlow()
        self._positions: set[fx.Node] = set()
        self._range_behind: dict[fx.Node, fx.Node] = {}
        """The `arange` of each of the positions that number several rows of a sample."""
        self._whole_ranges, self.misused_ranges = whole_ranges, set[fx.Node]()
        self._ranks: set[fx.Node] = set()
        self._histograms: set[fx.Node] = set()
        """Partial values that may only say how many of a part's tokens go to each expert."""
        self._held = {dataflow.aliases.group(node): name for node, name in self._program.state.items()}
        for (index, dim), rows in batch_dimensions.items():
            self.flow.rows[self._program.inputs[index]] = SampleAxis(dim, rows.per_sample, rows.inner)
        for op in ops:
            self._follow(op)
            self._follow_ranks(op)
            self._follow_writes(op)

    def _follow(self, op: fx.Node) -> None:
        flow, axes, name = self.flow, self._axes, base_name(op)
        operands = self._operands(op)
        rows = {node: flow.rows[node] for node in operands if node in flow.rows}
        partial = [node for node in operands if node in flow.partial]
        spanning = [n for n in operands if n not in flow.rows and any(map(axes.growing, tensors(n)))]
        updated = [
            self._held[g] for g in map(self._dataflow.aliases.group, written_inputs(op)) if g in self._held
        ]
        is_certain = not self._histograms.issuperset(partial)
        if name == "getitem" and operands[0] in flow.rows:
            self._keep(op, flow.rows[operands[0]].inner)
        elif is_training_norm(op) and self._is_synced(op, rows, partial):
            flow.norms.add(op)
            self._keep(op, rows[operands[0]].inner)
            flow.couplings.append(Coupling(op, "BatchNorm normalises over the batch", True))
        elif updated and (rows or partial):
            self._share(op, f"each pass updates {updated[0]} from its samples", True)
        elif _is_token_wise_module(op) and not any(n in flow.whole or n in flow.partial for n in operands):
            self._follow_within_module(op, rows)
        elif rows or (spanning and self._reads_weights(op)):
            self._follow_rows(op, rows, partial, spanning)
        elif spanning or (partial and any(map(axes.growing, tensors(op)))):
            self._share(op, _STATISTIC if partial else _PLACE, is_certain)
        elif partial and is_affine_in(op, partial):
            flow.partial.add(op)
            self._histograms.update([op] * self._histograms.issuperset(partial))
        elif partial:
            self._share(op, f"{name} is applied to a sum or mean over the batch", is_certain)
        elif not self._starts_rows(op) and any(map(axes.growing, tensors(op))):
            flow.whole.add(op)

    def _operands(self, op: fx.Node) -> list[fx.Node]:
        """Returns the op's tensor inputs, without those that give only a dtype or a device."""
        nodes = [node for node in op.all_input_nodes if node not in self._program.sizes.expressions]
        name = base_name(op)
        if name.startswith("new_") or (name.endswith("_like") and nodes[0] in self.flow.partial):
            return []
        return nodes[:1] if name in CASTS or name in ("view_as", "reshape_as") else nodes

    def _is_synced(self, op: fx.Node, rows: dict[fx.Node, SampleAxis], partial: list[fx.Node]) -> bool:
        return not partial and list(rows) == [op.args[0]] and rows[op.all_input_nodes[0]].dim != 1

    def _reads_weights(self, op: fx.Node) -> bool:
        """Whether the op reads a weight, which makes it worth going back to this replica's rows."""
        return any(node in self._program.state for node in op.all_input_nodes)

    def _starts_rows(self, op: fx.Node) -> bool:
        axis, name, given = self._axes.of(value(op)), base_name(op), arguments(op)
        if axis is None or axis.per_sample is None:
            return False
        if name == "arange":
            is_position = self._axes.number(given["end"]) == SAMPLES * axis.per_sample
            if not is_position or given.get("start") or op in self._whole_ranges:
                return False
            self._positions.add(op)
            if axis.per_sample > 1:
                self._range_behind[op] = op
        elif name == "repeat":
            source = value(given["self"]).shape
            at = axis.dim - (len(given["repeats"]) - len(source))
            axis = axis._replace(inner=self._axes.number(source[at]) if at >= 0 else axis.inner)
        elif name.removeprefix("new_") not in _UNIFORM and name != ATTENTION_MASK:
            return False
        self.flow.rows[op] = axis
        return True

    def _follow_rows(
        self, op: fx.Node, rows: dict[fx.Node, SampleAxis], partial: list[fx.Node], spanning: list[fx.Node]
    ) -> None:
        flow, name = self.flow, base_name(op)
        sliced = {node: axis for node in spanning if (axis := self._axis_to_slice(node, rows))}
        effect: RowsKept | RowEffect = RowEffect.UNKNOWN
        if len(sliced) == len(spanning):
            effect = effect_on_rows(op, rows | sliced, self._positions, self._axes)
        if effect is RowEffect.MIXES:
            self._share(op, "samples are compared or mixed with each other", True)
            return
        if effect is RowEffect.UNKNOWN:
            self._share(op, f"{kind(op)} is not known to keep samples apart", False)
            return
        for node in partial:
            self._convert(op, node, Conversion(ConversionKind.AVERAGE))
            flow.couplings.append(Coupling(op, _STATISTIC, node not in self._histograms))
        for node, axis in sliced.items():
            self._convert(op, node, Conversion(ConversionKind.OWN_ROWS, axis))
            flow.couplings.append(Coupling(op, _PLACE, False))
        if isinstance(effect, RowsKept):
            self._keep(op, effect.inner)
        else:
            flow.partial.add(op)
            self._histograms.update([op] * is_histogram(op))
            flow.sums.update([op] * (effect is RowEffect.SUM))
        numbered = self._positions.intersection(rows)
        if name in VIEWS | CASTS | RESHAPES | {"slice"} and op.args[0] in numbered:
            self._positions.add(op)
            self._follow_range(op, op.all_input_nodes[0])
        elif not name.endswith("_like"):
            for node in numbered - self._own_row_indices(op):
                self._convert(op, node, Conversion(ConversionKind.OFFSET))
                flow.couplings.append(Coupling(op, _PLACE, False))

    def _follow_range(self, view: fx.Node, source: fx.Node) -> None:
        if (origin := self._range_behind.get(source)) is None:
            return
        self._range_behind[view], axis = origin, self.flow.rows.get(view)
        if axis and axis.per_sample == self.flow.rows[origin].per_sample:
            self.flow.rows[view] = axis._replace(inner=None)  # It suits rows that lie in any way.
        else:
            self.misused_ranges.add(origin)

    def _own_row_indices(self, op: fx.Node) -> set[fx.Node]:
        """Returns the index that picks each sample's own row: the `arange` of `x[arange(len(x)), labels]`."""
        given = arguments(op)
        if base_name(op) not in ("index", "index_put") or given["self"] not in self.flow.rows:
            return set()
        dim, indices = self.flow.rows[given["self"]].dim, given["indices"]
        return {index for index in indices[dim : dim + 1] if indices.count(index) == 1}

    def _follow_within_module(self, op: fx.Node, rows: dict[fx.Node, SampleAxis]) -> None:
        inner = next((axis.inner for axis in rows.values() if axis.inner), None)
        if axis := self._axes.of(value(op)):
            self.flow.rows[op] = axis._replace(inner=axis.inner or inner)
        elif rows:  # It never leaves the module, but must hand on how the tokens lie.
            self.flow.rows[op] = SampleAxis(0, None, inner)

    def _axis_to_slice(self, node: fx.Node, rows: dict[fx.Node, SampleAxis]) -> SampleAxis | None:
        """Returns the axis on which to slice a shared value so that it matches the op's other operands."""
        axis = self._axes.of(value(node))
        if axis is None or axis.per_sample is None:
            return None
        inners = (other.inner for other in rows.values() if other.per_sample == axis.per_sample)
        return axis._replace(inner=next(filter(None, inners), axis.per_sample))

    def _keep(self, op: fx.Node, inner: int | None) -> None:
        axis = self._axes.of(tensors(op)[0]) if tensors(op) else None
        if axis:
            self.flow.rows[op] = axis._replace(inner=axis.inner or inner)

    def _share(self, op: fx.Node, what: str, is_certain: bool) -> None:
        flow = self.flow
        flow.whole.add(op)
        operands = op.all_input_nodes if base_name(op) in ("view_as", "reshape_as") else self._operands(op)
        for node in operands:
            if node in self._positions:
                self._convert(op, node, Conversion(ConversionKind.OFFSET))
            if node in flow.rows:
                axis = flow.rows[node]
                self._convert(
                    op,
                    node,
                    Conversion(ConversionKind.GATHER, axis._replace(inner=axis.inner or axis.per_sample)),
                )
            elif node in flow.partial:
                self._convert(op, node, Conversion(ConversionKind.AVERAGE))
        if op in flow.conversions:
            flow.couplings.append(Coupling(op, what, is_certain))

    def _convert(self, op: fx.Node, node: fx.Node, conversion: Conversion) -> None:
        self.flow.conversions.setdefault(op, {}).setdefault(node, []).append(conversion)
        if node in self._range_behind:
            self.misused_ranges.add(self._range_behind[node])
        axis = conversion.axis
        if not isinstance(value(node), torch.Tensor) or kind(node) == ATTENTION_MASK:
            self._obstruct(op, "what it reads is not a tensor")
        elif kind(op) == "gradient_hook":
            self._obstruct(op, "it has a gradient hook")
        elif axis and axis.per_sample is None:
            self._obstruct(op, "the number of its rows depends on the data")
        elif axis and axis.inner != axis.per_sample and self._axes.holds_length(value(node).shape[axis.dim]):
            self._obstruct(op, "its samples are interleaved, and their lengths vary")
        elif self._is_view_written_later(op, node) or (
            node in written_inputs(op) and self._aliases_read_later(op, node)
        ):
            self._obstruct(op, "it writes into a view")

    def _is_view_written_later(self, op: fx.Node, node: fx.Node) -> bool:
        """Whether the op makes a view that is written later.

        The write would only reach the converted copy.
        """
        dataflow, at = self._dataflow, self._program.index.get(op, len(self._program.ops))
        is_view = dataflow.aliases.group(op) is dataflow.aliases.group(node) and node not in written_inputs(
            op
        )
        return is_view and dataflow.is_written_from(node, at + 1)

    def _follow_ranks(self, op: fx.Node) -> None:
        """Records a coupling where the samples are sorted and a limit is put on their rank.

        A limit on a sample's rank may bind only in a larger batch than an experiment tries.
        """
        flow, name = self.flow, base_name(op)
        if op not in flow.whole:
            return
        ranked = self._ranks.intersection(op.all_input_nodes)
        takes_the_first = name in ("slice", "narrow", "topk", "kthvalue") and self._limits_rows(op)
        if takes_the_first or (ranked and name in _COMPARISONS):
            flow.couplings.append(Coupling(op, "samples are ranked against each other", True))
        is_order = name == "getitem" and base_name(op.all_input_nodes[0]) == "sort" and op.args[1] == 1
        if name == "argsort" or is_order or (ranked and (is_elementwise(op) or name in RESHAPES)):
            self._ranks.add(op)

    def _limits_rows(self, op: fx.Node) -> bool:
        given = arguments(op)
        source, limit = value(given["self"]), given.get("end", given.get("length", given.get("k")))
        is_open = limit is None or (isinstance(limit, int) and not 0 <= limit < 2**62)
        return not is_open and given["dim"] % max(source.ndim, 1) in self._axes.growing(source)

    def _follow_writes(self, op: fx.Node) -> None:
        flow = self.flow
        for target in written_inputs(op):
            if self._dataflow.aliases.group(target) in self._held:
                drawn = (n for n in ancestors(op) if n not in flow.rows and kind(n) not in USER_CODE)
                if op not in flow.norms and any(map(has_side_effects, drawn)):
                    self._obstruct(op, "it stores random numbers")
                continue
            for alias in self._aliases_read_later(op, target):
                if op in flow.partial:
                    flow.partial.add(alias)
                elif op in flow.rows and alias in flow.rows and flow.rows[alias].inner is None:
                    flow.rows[alias] = flow.rows[alias]._replace(inner=flow.rows[op].inner)
                self._positions.discard(alias)

    def _aliases_read_later(self, op: fx.Node, target: fx.Node) -> list[fx.Node]:
        return self._dataflow.aliases_live_across(target, self._program.index.get(op, 0))

    def _obstruct(self, op: fx.Node, why: str) -> None:
        self.flow.obstacle = self.flow.obstacle or f"{why}{source_of(op)}"


def _is_token_wise_module(op: fx.Node) -> bool:
    """Whether the op is in transformers' fused experts, which sort tokens and then restore their order."""
    classes = (str(name) for _, name in (op.meta.get("nn_module_stack") or {}).values())
    return any(name.startswith("transformers.") and name.endswith("Experts") for name in classes)
