"""Finds the attention and MLP blocks that tensor parallelism can divide, from the graph alone.

From each linear layer the search walks back, carrying the dimension that would be divided. If every
path ends at another linear layer, and nothing else reads the values between, then the first layers
can be divided by columns and the last by rows, with one all-reduce at the end.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from autostage.runtime.capture.analysis.vocabulary import EMBEDDING, divisible_by_class
from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.program import Program, arguments, kind, tensors, value

_ELEMENTWISE = {
    *("dropout", "to", "type_as", "contiguous", "clone", "alias", "expand", "masked_fill", "where"),
    *("gelu", "silu", "relu", "relu_", "silu_", "leaky_relu", "mish", "elu", "softplus", "square"),
}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze"}
_ALONG_OTHER_DIMENSIONS = {"slice", "narrow", "cat", "softmax", "repeat_interleave", "mean", "sum"}


class ShardedDim(NamedTuple):
    """The dimension along which tensor parallelism shards a value.

    It is cut into `groups` equal runs, and each device takes its part of every run.

    A fused query, key and value projection has three groups.
    """

    dimension: int
    groups: int = 1


class LinearOp(NamedTuple):
    """The operands of a `linear` or `addmm` op whose weight only such ops use, side ops aside."""

    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    output_dimension: int
    """The weight's dimension that holds the output features."""


@dataclass
class TensorParallelBlock:
    """Column-parallel linear layers, the row-parallel ones that end the block, and the ops between.

    An embedding or a head that is divided by vocabulary is a block of one op, without `values`.
    """

    values: dict[fx.Node, ShardedDim] = field(default_factory=dict)
    """Every divided value: the columns' outputs and what is computed from them."""
    columns: list[fx.Node] = field(default_factory=list)
    rows: list[fx.Node] = field(default_factory=list)
    """The ops whose results the ranks add up."""
    heads: list[fx.Node] = field(default_factory=list)
    """The fused heads, which read a whole input and give a whole result."""
    weights: dict[fx.Node, ShardedDim] = field(default_factory=dict)
    limit: int = 0
    """The tensor degree must divide this."""

    @property
    def ops(self) -> list[fx.Node]:
        return [*self.values, *self.rows, *self.heads]


_Step = tuple[fx.Node, ShardedDim]


class _NotDivisible(Exception):
    pass


def as_linear(program: Program, op: fx.Node) -> LinearOp | None:
    given = arguments(op)
    if kind(op) == "linear":
        linear = LinearOp(given["input"], given["weight"], given["bias"], 0)
    elif kind(op) == "addmm" and given["beta"] == given["alpha"] == 1:
        linear = LinearOp(given["mat1"], given["mat2"], given["self"], 1)
    else:
        return None
    weights = [linear.weight] + ([linear.bias] if linear.bias else [])
    users = (user for node in weights for user in node.users if user not in program.side_ops)
    own = all(node in program.state for node in weights) and all(kind(user) == kind(op) for user in users)
    return linear if own and value(linear.weight).ndim == 2 else None


def find_tensor_blocks(program: Program) -> list[TensorParallelBlock]:
    """Returns disjoint blocks. A low-rank pair, as in LoRA, is divided with the block around it."""
    blocks = _blocks(program, low_rank_pairs=False) or _blocks(program, low_rank_pairs=True)
    limit = math.gcd(*(block.limit for block in blocks))
    for op, dims in divisible_by_class(program, limit).items() if limit > 1 else ():
        block = TensorParallelBlock(weights={weight: ShardedDim(dim) for weight, dim in dims.items()})
        (block.rows if op.target is EMBEDDING else block.heads).append(op)
        blocks.append(block)
    return blocks


def _blocks(program: Program, low_rank_pairs: bool) -> list[TensorParallelBlock]:
    blocks: list[TensorParallelBlock] = []
    taken: set[fx.Node] = set()
    dead_ends: set[_Step] = set()
    for op in program.ops:
        if op not in taken and op not in program.side_ops and as_linear(program, op):
            try:
                block = _Search(program, dead_ends).block_ending_at(op)
            except _NotDivisible:
                continue
            if len(block.values) == 1 and not low_rank_pairs:
                continue
            # An odd block would rule out every usual degree for the others.
            if math.gcd(block.limit, 6) > 1 and taken.isdisjoint(block.ops):
                blocks.append(block)
                taken.update(block.ops)
    blocks = _agreeing(program, blocks)
    if any(block.limit % 2 == 0 for block in blocks) and math.gcd(*(block.limit for block in blocks)) == 1:
        return _agreeing(program, [block for block in blocks if block.limit % 2 == 0])
    return blocks


def _agreeing(program: Program, blocks: list[TensorParallelBlock]) -> list[TensorParallelBlock]:
    """Keeps the blocks whose weights every reader divides alike, as when two passes run one layer."""
    while True:
        block_of = {op: block for block in blocks for op in (*block.columns, *block.rows)}
        kept = [
            block
            for block in blocks
            if all(
                user in block_of and block_of[user].weights.get(weight) == split
                for weight, split in block.weights.items()
                for user in weight.users
                if user in program.index and user not in program.side_ops
            )
        ]
        if len(kept) == len(blocks):
            return kept
        blocks = kept


class _Search:
    """Grows one block backwards from the linear layer that would end it."""

    def __init__(self, program: Program, dead_ends: set[_Step]) -> None:
        self.program, self.block = program, TensorParallelBlock()
        self._dead_ends = dead_ends
        """What earlier searches could not divide. Each would otherwise walk the whole residual stream."""

    def block_ending_at(self, op: fx.Node) -> TensorParallelBlock:
        block, linear = self.block, as_linear(self.program, op)
        assert linear
        pending: list[list[_Step]] = [[(linear.input, ShardedDim(value(linear.input).ndim - 1))]]
        while pending:
            path = pending.pop()
            node, split = path[-1]
            if node in block.values:
                if block.values[node] != split:
                    raise _NotDivisible
                continue
            try:
                pending += [[*path, step] for step in self._add_value(node, split)]
            except _NotDivisible:
                self._dead_ends.update(path)
                raise
        for node, split in block.values.items():
            for user in (user for user in node.users if user not in self.program.side_ops):
                if user in self.program.index and user not in block.values:
                    self._add_row(user, node, split)
        # A divided value must not also be read whole by another op of the block.
        for node, split in block.values.items():
            divided = {source for source, _ in self._divided_inputs(node, split)}
            if any(source in block.values and source not in divided for source in node.all_input_nodes):
                raise _NotDivisible
        block.columns = list(dict.fromkeys(block.columns))
        return block

    def _add_value(self, node: fx.Node, split: ShardedDim) -> list[_Step]:
        """Adds a divided value to the block, and returns those that it needs divided in turn."""
        if (node, split) in self._dead_ends or node not in self.program.index or not tensors(node):
            raise _NotDivisible
        self.block.values[node] = split
        extent, remainder = divmod(self._shape(node)[split.dimension], split.groups)
        self.block.limit = math.gcd(self.block.limit, extent)
        if remainder:
            raise _NotDivisible
        return self._divided_inputs(node, split)

    def _add_row(self, op: fx.Node, source: fx.Node, split: ShardedDim) -> None:
        linear = as_linear(self.program, op)
        if not linear or linear.input is not source or split.dimension != value(source).ndim - 1:
            raise _NotDivisible
        self.block.rows.append(op)
        self.block.weights[linear.weight] = ShardedDim(1 - linear.output_dimension, split.groups)

    def _shape(self, node: fx.Node) -> list[int]:
        sizes, tensor = self.program.sizes, tensors(node)[0]
        if not all(map(sizes.is_known, tensor.shape)):
            raise _NotDivisible
        return sizes.shape(tensor, sizes.example_values)

    def _divided_inputs(self, op: fx.Node, split: ShardedDim) -> list[tuple[fx.Node, ShardedDim]]:
        """The inputs that must be divided for the op to give a divided result. Others are read whole."""
        name, given, (dimension, groups) = kind(op), arguments(op), split
        rank = tensors(op)[0].ndim
        sources = [n for n in op.all_input_nodes if tensors(n) and 0 not in self._shape(n)]
        if linear := as_linear(self.program, op):
            if dimension != rank - 1:
                raise _NotDivisible
            self.block.columns.append(op)
            self.block.weights[linear.weight] = ShardedDim(linear.output_dimension, groups)
            if linear.bias:
                self.block.weights[linear.bias] = ShardedDim(0, groups)
            return []
        if op.target is operator.getitem:
            return [(sources[0], split)]
        if name in RESHAPES:
            return [(sources[0], _before_reshape(self._shape(sources[0]), self._shape(op), split))]
        if name == "transpose":
            swap = {given["dim0"] % rank: given["dim1"] % rank, given["dim1"] % rank: given["dim0"] % rank}
            return [(sources[0], ShardedDim(swap.get(dimension, dimension), groups))]
        if name == "permute":
            return [(sources[0], ShardedDim(given["dims"][dimension] % rank, groups))]
        if name in ("unbind", "select"):
            return [(sources[0], ShardedDim(dimension + (given["dim"] % (rank + 1) <= dimension), groups))]
        if name in ("split", "chunk"):
            if given["dim"] % rank != dimension:
                return [(sources[0], split)]
            parts = {int(part.shape[dimension]) for part in tensors(op)}
            if len(parts) > 1:
                raise _NotDivisible
            return [(sources[0], ShardedDim(dimension, groups * len(tensors(op))))]
        if name in _ALONG_OTHER_DIMENSIONS and given.get("dim") is not None:
            along = given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]]
            same_rank = all(value(source).ndim == rank for source in sources)
            repeats_heads = name == "repeat_interleave" and len(sources) == 1 and groups == 1
            whole_slice = (
                name == "slice" and self._shape(op) == self._shape(sources[0]) and not given["start"]
            )
            if same_rank and (dimension not in [d % rank for d in along] or repeats_heads or whole_slice):
                return [(source, split) for source in sources]
            raise _NotDivisible
        if (traits := traits_of(op.target)) or name == "rms_norm":
            across = traits.across if traits else {"input": range(-len(given["normalized_shape"]), 0)}
            operands = {given[operand]: dims for operand, dims in across.items() if given[operand]}
            has_matrix = any(value(source).ndim > 1 for source in sources if source not in operands)
            if has_matrix or any(dimension - rank in dims for dims in operands.values()):
                raise _NotDivisible
            return self._broadcast(list(operands), rank, split)
        batched_product = name in ("matmul", "bmm", "scaled_dot_product_attention") and dimension < rank - 2
        if batched_product or name in _ELEMENTWISE or torch.Tag.pointwise in getattr(op.target, "tags", ()):
            return self._broadcast(sources, rank, split)
        raise _NotDivisible

    def _broadcast(
        self, sources: list[fx.Node], rank: int, split: ShardedDim
    ) -> list[tuple[fx.Node, ShardedDim]]:
        aligned = [(source, split.dimension - rank + value(source).ndim) for source in sources]
        return [(s, ShardedDim(d, split.groups)) for s, d in aligned if d >= 0 and self._shape(s)[d] > 1]


def _before_reshape(before: list[int], after: list[int], split: ShardedDim) -> ShardedDim:
    """Returns the sharding of a reshape's input that picks the same elements as `split` of its output."""
    run = math.prod(after[split.dimension :]) // split.groups
    for dimension in range(len(before)):
        inner, span = math.prod(before[dimension + 1 :]), math.prod(before[dimension:])
        if inner < run <= span and run % inner == 0 and span % run == 0:
            return ShardedDim(dimension, span // run)
    raise _NotDivisible
