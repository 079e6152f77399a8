"""Follows the tokens from a program's attention ops outwards.

An op that is known to treat each token by itself runs on a rank's own tokens, and a sum over tokens adds up
the ranks' terms. What follows from the batch alone, such as positions and shifted labels, is computed whole
and cut where it meets divided values. Any other op gets its operands gathered, which is slow but exact.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from torch import fx

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import TensorParallelBlock
from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.program import ancestors, arguments, kind, source_of
from autostage.runtime.division.proof.op_dims import PRODUCTS
from autostage.runtime.division.tokens.axis import TokenAxis
from autostage.runtime.division.tokens.dim_links import operands_of
from autostage.runtime.division.tokens.rules import DividedOp, TokenRules

_HOOKS = {"gradient_hook", "hooked_module"}


class Level(IntEnum):
    """Which of a sample's tokens a rank has."""

    WHOLE = 0
    CONTEXT = 1
    """Its share in its context group."""
    SEQUENCE = 2
    """Its share of those in its tensor group."""


@dataclass
class TokenFlow:
    """The ops that run on a rank's own tokens."""

    divided: dict[fx.Node, DividedOp] = field(default_factory=dict)
    attentions: set[fx.Node] = field(default_factory=set)
    """The divided ops that attend to the other ranks' tokens."""
    in_sequence: set[fx.Node] = field(default_factory=set)
    """The divided ops between the tensor blocks, whose tokens a tensor group divides further."""
    scattered: set[fx.Node] = field(default_factory=set)
    """The last ops of tensor blocks, whose terms are added up into such parts."""
    obstacle: str | None = None
    """Why no op is divided."""

    def axis(self, node: fx.Node) -> TokenAxis | None:
        return self.divided[node].result if node in self.divided else None

    def level_of_op(self, op: fx.Node) -> Level:
        return Level((op in self.divided) + (op in self.in_sequence))

    def level_of_value(self, node: fx.Node) -> Level:
        return Level(self.level_of_op(node) + (node in self.scattered)) if self.axis(node) else Level.WHOLE

    def route(self, op: fx.Node, source: fx.Node) -> tuple[Level, Level, Level]:
        """Returns the level that an operand has, the one that it is gathered to, and the one it is cut to."""
        wanted = self.divided[op].reads.get(source) if op in self.divided else None
        start, end = self.level_of_value(source), self.level_of_op(op) if wanted else Level.WHOLE
        return start, min(start, end) if wanted == self.axis(source) else Level.WHOLE, end


def follow_tokens(
    dataflow: Dataflow, blocks: Sequence[TensorParallelBlock], kept_whole: Collection[fx.Node] = ()
) -> TokenFlow:
    """Returns the flow under context parallelism. The `kept_whole` ops get all tokens."""
    program = dataflow.program
    if hook := next((op for op in program.ops if kind(op) in _HOOKS), None):
        return TokenFlow(obstacle=f"a hook needs the gradient of all tokens at once{source_of(hook)}")
    rules, whole = TokenRules(program), {*kept_whole, *program.values.outputs}
    taken = {node: split.dimension for block in blocks for node, split in block.values.items()}
    while True:
        flow = _Propagation(dataflow, rules, whole, taken).flow
        if not (broken := _with_lost_writes(dataflow, flow) - whole):
            break
        whole |= broken
    for op in (op for op in program.ops if kind(op) == "as_strided"):
        if not ancestors(op).isdisjoint(flow.divided):
            return TokenFlow(obstacle=f"as_strided relies on where all tokens lie in memory{source_of(op)}")
    return flow


def divide_between_blocks(dataflow: Dataflow, flow: TokenFlow, blocks: Sequence[TensorParallelBlock]) -> None:
    """Adds sequence parallelism to the flow."""
    shards = {node for block in blocks for node in (*block.values, *block.weights)}
    inside = {op for block in blocks for op in block.ops} | flow.attentions
    flow.in_sequence = {
        op for op in flow.divided if op not in inside and shards.isdisjoint(op.all_input_nodes)
    }
    items = (op for op in flow.divided if kind(op) == "getitem")
    flow.in_sequence -= {op for op in items if op.args[0] not in flow.in_sequence}
    flow.scattered = {row for block in blocks for row in block.rows if flow.axis(row)}
    while broken := _with_lost_writes(dataflow, flow) & (flow.in_sequence | flow.scattered):
        flow.in_sequence -= broken
        flow.scattered -= broken


def gathering_columns(
    dataflow: Dataflow, flow: TokenFlow, blocks: Sequence[TensorParallelBlock]
) -> dict[fx.Node, fx.Node]:
    """Maps each first layer of a block to its input, if it can keep only the rank's own tokens of that."""
    return {
        op: source
        for block in blocks
        for op in block.columns
        if op in flow.divided and kind(op) in ("linear", "addmm") and "regions" not in op.meta
        for source in flow.divided[op].reads
        if flow.route(op, source) == (Level.SEQUENCE, Level.CONTEXT, Level.CONTEXT)
        and not dataflow.is_written_from(source, dataflow.program.index[op])
    }


def _with_lost_writes(dataflow: Dataflow, flow: TokenFlow) -> set[fx.Node]:
    """Returns the values that share written memory, where gathering or cutting one would make a copy."""
    program, group, broken = dataflow.program, dataflow.aliases.group, set()
    for shared in dataflow.last_write:
        members = dataflow.members[shared]
        for op in (member for member in members if member in program.index):
            at, written = program.index[op], written_inputs(op)
            for source in (node for node in operands_of(op) if group(node) is shared):
                is_seen = source not in program.index or dataflow.aliases_live_across(source, at)
                matters = is_seen if source in written else dataflow.is_written_from(source, at)
                if matters and len(set(flow.route(op, source))) > 1:
                    broken.update(members)
    # A tuple is never gathered, so it stays as whole as its items are.
    return broken | {node.all_input_nodes[0] for node in broken if kind(node) == "getitem"}


def _is_layer(op: fx.Node) -> bool:
    return kind(op) in PRODUCTS or kind(op).startswith(("embedding", "conv")) or bool(traits_of(op.target))


class _Propagation:
    """Goes back from the attention ops to where their tokens start, and then forwards through all ops."""

    def __init__(
        self, dataflow: Dataflow, rules: TokenRules, whole: set[fx.Node], taken: Mapping[fx.Node, int]
    ) -> None:
        """`taken` has the dimension that tensor parallelism divides, of each value in a block."""
        self._dataflow, self._program, self._rules, self._taken = dataflow, dataflow.program, rules, taken
        self.flow, self._activations = TokenFlow(), self._from_weights()
        ops = [op for op in self._program.ops if op in self._activations and op not in whole]
        self._attentions = {op: found for op in ops if (found := self._fitting(op, rules.attention(op)))}
        self._wanted = {op: axis for op in ops if (axis := self._axis_of_scores(op))}
        self._lengths = {axis.length for axis in self._wanted.values()}
        self._lengths |= {axis.length for each in self._attentions.values() for axis in each.reads.values()}
        if not self._lengths:
            self.flow.obstacle = "the model has no attention over a sequence"
            return
        for op in reversed(ops):
            divided = self._attentions.get(op) or self._as_wanted(op)
            for node, axis in divided.reads.items() if divided else ():
                self._wanted.setdefault(node, axis)
        for op in ops:
            if divided := next(filter(None, self._candidates(op)), None):
                self.flow.divided[op] = divided
        self.flow.attentions = set(self._attentions)

    def _from_weights(self) -> set[fx.Node]:
        """Returns the ops that depend on a layer's weights, unlike a rotary table or a mask."""
        program, found = self._program, set(self._program.trainable)
        for op in program.ops:
            sources = op.all_input_nodes
            if not found.isdisjoint(sources) or (any(n in program.state for n in sources) and _is_layer(op)):
                found.add(op)
                for target in written_inputs(op):
                    found.update(self._dataflow.members[self._dataflow.aliases.group(target)])
        return found

    def _axis_of_scores(self, op: fx.Node) -> TokenAxis | None:
        """Recognises attention that is written out. Each rank takes its queries' rows, and all keys."""
        if kind(op) != "softmax" or len(shape := self._rules.shape(op)) < 3:
            return None
        is_square = shape[-1] - shape[-2] in (0, 1) and shape[-2] != 1  # One more key may be a sink.
        is_square = is_square and arguments(op)["dim"] % len(shape) == len(shape) - 1
        return TokenAxis(len(shape) - 2, shape[-2]) if is_square else None

    def _candidates(self, op: fx.Node) -> Iterator[DividedOp | None]:
        flow, rules = self.flow, self._rules
        yield self._attentions.get(op)
        if kind(op) == "getitem":
            source = op.all_input_nodes[0]
            yield (axis := flow.axis(source)) and DividedOp(axis, {source: axis})
            return
        operands = {node: axis for node in operands_of(op) if (axis := flow.axis(node))}
        if len(operands) > 1:
            yield self._as_wanted(op)
        for node, axis in operands.items():
            yield self._fitting(op, rules.from_operand(op, node, axis))
        yield self._as_wanted(op)
        if kind(op) == "linear" and len(shape := rules.shape(op)) > 2 and shape[-2] in self._lengths:
            # After an op that needed all tokens, a product is worth going back to the rank's own.
            yield self._fitting(op, rules.from_result(op, TokenAxis(len(shape) - 2, shape[-2])))

    def _as_wanted(self, op: fx.Node) -> DividedOp | None:
        axis = self._wanted.get(op)
        return axis and self._fitting(op, self._rules.from_result(op, axis))

    def _fitting(self, op: fx.Node, divided: DividedOp | None) -> DividedOp | None:
        """Rules out dividing a layer's weight, or a dimension that a tensor group divides."""
        if divided is None or (kind(op) == "addmm" and op.args[2] in divided.reads):
            return None
        axes = {op: divided.result, **divided.reads}
        return None if any(axis and self._taken.get(n) == axis.dim for n, axis in axes.items()) else divided
