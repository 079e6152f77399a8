"""Rewrites the blocks that `tensor_blocks` found to work on one device's shard."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import ShardedDim, TensorParallelBlock, as_linear
from autostage.runtime.capture.program import arguments, kind, value
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.tensor.sequence import SequenceEnds
from autostage.runtime.parallel.tensor.vocabulary import VocabularyParallel
from autostage.runtime.timing.clock import Activity
from autostage.runtime.torch_private import tree_map_only


def _summed(tensor: torch.Tensor, parallel: ParallelContext) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    with parallel.clock.doing(Activity.COMMUNICATION):
        dist.all_reduce(total, group=parallel.tensor_group)
    return total


def _joined(split: ShardedDim, parallel: ParallelContext, shard: torch.Tensor) -> torch.Tensor:
    own = shard.detach().unflatten(split.dimension, (split.groups, -1)).contiguous()
    shards = [torch.empty_like(own) for _ in range(parallel.dims.tensor)]
    with parallel.clock.doing(Activity.COMMUNICATION):
        dist.all_gather(shards, own, group=parallel.tensor_group)
    return torch.cat(shards, split.dimension + 1).flatten(split.dimension, split.dimension + 1)


class _CopyToBlock(torch.autograd.Function):
    """Enters a tensor-parallel block. Every shard reads the value, so backward sums their gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, parallel: ParallelContext) -> torch.Tensor:
        ctx.parallel = parallel
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(gradients[0], ctx.parallel), None


class _ReduceFromBlock(torch.autograd.Function):
    """Leaves a tensor-parallel block. Each shard holds one term of the result, so forward sums them."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, parallel: ParallelContext) -> torch.Tensor:
        return _summed(tensor, parallel)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def _with_bias(total: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return total + bias.to(total.dtype)


class TensorParallel:
    """A `Rewrite` that shards attention and MLP blocks as Megatron does, with an all-reduce at each end."""

    def __init__(
        self,
        dataflow: Dataflow,
        parallel: ParallelContext,
        blocks: Sequence[TensorParallelBlock],
        sequence: SequenceEnds | None,
    ) -> None:
        """With `sequence`, the ends that it lists gather and scatter tokens instead."""
        self._program, self._needs_grad, self._parallel = dataflow.program, dataflow.needs_grad, parallel
        self._only_in_bf16 = dataflow.only_in_bf16
        self._sequence = sequence
        self._block_of = {op: block for block in blocks for op in block.ops}
        self._divided = {node: split for b in blocks for node, split in (b.values | b.weights).items()}
        self._vocabulary = VocabularyParallel(parallel, self._divided)
        self._entered: dict[fx.Node, fx.Node] = {}
        self.splits = {self._program.state[w]: split for b in blocks for w, split in b.weights.items()}
        spans = [[self._program.index[op] for op in block.ops] for block in blocks if block.ops]
        self.inner_cuts = {cut for span in spans for cut in range(min(span) + 1, max(span) + 1)}

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        block = self._block_of.get(op)
        if self._vocabulary.divides(op):
            return self._by_vocabulary(op, copied)
        if block is None:
            if any(source in self._divided for source in op.all_input_nodes):
                self._read_whole(op, copied)
            return copied
        if op in block.rows:
            return self._row(op, copied)
        if self._sequence and op in self._sequence.columns:
            self._sequence.gather_in(op, copied)
            return copied
        with copied.graph.inserting_before(copied):
            for source, local in zip(op.all_input_nodes, copied.all_input_nodes, strict=True):
                if source in self._needs_grad and source not in block.values and source not in block.weights:
                    copied.replace_input_with(local, self._enter(local, source in self._only_in_bf16))
            self._shrink_sizes(op, copied, block.values[op])
        return copied

    def _by_vocabulary(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        self._vocabulary.localise(op, copied)
        if kind(op) == "embedding":
            return self._leave(op, copied)
        if self._needs_grad.issuperset((op, hidden := op.all_input_nodes[0])):
            with copied.graph.inserting_before(copied):
                copied.update_arg(0, self._enter(copied.all_input_nodes[0], hidden in self._only_in_bf16))
        return copied

    def _read_whole(self, op: fx.Node, copied: fx.Node) -> None:
        """Gathers the divided values and weights that an op reads for a logged value, or in an evaluation."""

        def gathered(shards: Any, dimension: int, groups: int) -> Any:
            join = partial(_joined, ShardedDim(dimension, groups), self._parallel)
            return tree_map_only(torch.Tensor, join, shards)

        for source, local in zip(op.all_input_nodes, copied.all_input_nodes, strict=True):
            if split := self._divided.get(source):
                with copied.graph.inserting_before(copied):
                    copied.replace_input_with(local, copied.graph.call_function(gathered, (local, *split)))

    def _enter(self, node: fx.Node, in_bf16: bool) -> fx.Node:
        def enter_block(tensor: torch.Tensor) -> torch.Tensor:
            return _CopyToBlock.apply(tensor.bfloat16() if in_bf16 else tensor, self._parallel)

        if node not in self._entered:
            self._entered[node] = node.graph.call_function(enter_block, (node,))
        return self._entered[node]

    def _leave(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        def leave_block(term: torch.Tensor) -> torch.Tensor:
            total: torch.Tensor = _ReduceFromBlock.apply(term, self._parallel)
            return total

        if self._sequence and op in self._sequence.rows:
            return self._sequence.scatter(op, copied)
        return copied.graph.call_function(leave_block, (copied,))

    def _row(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        linear = as_linear(self._program, op)
        assert linear
        local = dict(zip(op.all_input_nodes, copied.all_input_nodes, strict=True))
        copied.target = torch.ops.aten.mm.default if kind(op) == "addmm" else op.target
        copied.args, copied.kwargs = (local[linear.input], local[linear.weight]), {}
        total = self._leave(op, copied)
        return copied.graph.call_function(_with_bias, (total, local[linear.bias])) if linear.bias else total

    def _shrink_sizes(self, op: fx.Node, copied: fx.Node, split: ShardedDim) -> None:
        def shrunk(size: Any) -> Any:
            if isinstance(size, fx.Node):
                return copied.graph.call_function(operator.floordiv, (size, self._parallel.dims.tensor))
            return size if size == -1 else size // self._parallel.dims.tensor

        if kind(op) in ("view", "reshape", "expand"):
            sizes = list(copied.args[1])  # type: ignore[arg-type]
            sizes[split.dimension] = shrunk(sizes[split.dimension])
            copied.update_arg(1, sizes)
        elif kind(op) == "unflatten":
            sizes, first = list(copied.args[2]), arguments(op)["dim"] % value(op.args[0]).ndim  # type: ignore[arg-type]
            if 0 <= (at := split.dimension - first) < len(sizes):
                sizes[at] = shrunk(sizes[at])
                copied.update_arg(2, sizes)
        elif kind(op) == "split" and _dimension(op) % value(op)[0].ndim == split.dimension:
            copied.update_arg(1, shrunk(copied.args[1]))


def _dimension(split: fx.Node) -> int:
    return split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)  # type: ignore[return-value]
