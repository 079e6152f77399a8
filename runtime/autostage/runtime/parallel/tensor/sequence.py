"""The ends of a tensor block under sequence parallelism, where each rank has its own tokens outside it."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.tensor import DTensor

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import TensorParallelBlock
from autostage.runtime.capture.program import arguments, kind, value
from autostage.runtime.cuda.nccl import sparse_sum
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.tokens.flow import Level, gathering_columns
from autostage.runtime.parallel.chunks.fragments import calling
from autostage.runtime.parallel.chunks.weight_copies import original
from autostage.runtime.parallel.tokens.group import TokenGroup
from autostage.runtime.parallel.tokens.layout import TokenLayout
from autostage.runtime.parallel.tokens.parts import TokenSplit
from autostage.runtime.timing.clock import Activity
from autostage.runtime.torch_private import has_gradient_hooks

Tensor = torch.Tensor
GATHERING_LAYER = "gathering_layer"
_LARGE_BYTES = 2**20


@dataclass
class GatheringLayer:
    """A block's first layer. A later `Rewrite` finds it in the op's `meta`, under `GATHERING_LAYER`."""

    is_linear: bool
    """Its weight has a row for each output, and else a column."""
    take_gradient: Callable[[Tensor, Tensor, Tensor], None] | None = None
    """If set, it gets (weight, input, gradient of the output), and autograd gives the weight nothing."""


class SequenceEnds:
    """Gathers the tokens in a block's first layers, and scatters the sum of its last."""

    def __init__(
        self, dataflow: Dataflow, layout: TokenLayout, blocks: Sequence[TensorParallelBlock]
    ) -> None:
        self._layout = layout
        self.columns = gathering_columns(dataflow, layout.flow, blocks)
        """The layers that gather their input themselves, each with that input."""
        self.rows = layout.flow.scattered
        self._products: dict[tuple[fx.Node, torch.dtype], tuple[fx.Node, list[GatheringLayer]]] = {}

    def gather_in(self, op: fx.Node, copied: fx.Node) -> None:
        """Adds the layer to one call for all that read its input, which is then gathered only once."""
        layout, graph, given, dtype = self._layout, copied.graph, arguments(copied), value(op).dtype
        names = ("input", "weight", "bias") if kind(op) == "linear" else ("mat1", "mat2", "self")
        tokens, *weights = (given[name] for name in names)

        layers: list[GatheringLayer] = []

        def gathered_products(own: Tensor, split: TokenSplit, *weights: Any) -> tuple[Tensor, ...]:
            return _gathered_products(layout.tensor, split, layers, own.to(dtype), weights)

        # A layer can join an earlier call only if its weights exist by then.
        exists = all(node.op == "placeholder" for node in weights if node)
        if not exists or (tokens, dtype) not in self._products:
            source = self.columns[op]
            split = layout.split_node(graph, source, layout.flow.divided[op].reads[source], Level.SEQUENCE)
            with graph.inserting_before(copied):
                self._products[tokens, dtype] = (
                    graph.call_function(gathered_products, (tokens, split)),
                    layers,
                )
        call, joined = self._products[tokens, dtype]
        call.args = (*call.args, *weights)
        copied.target, copied.args, copied.kwargs = operator.getitem, (call, len(joined)), {}
        joined.append(copied.meta.setdefault(GATHERING_LAYER, GatheringLayer(kind(op) == "linear")))

    def scatter(self, op: fx.Node, term: fx.Node) -> fx.Node:
        layout, axis = self._layout, self._layout.flow.axis(op)
        assert axis
        return calling(
            layout.tensor.scatter_sum, term, layout.split_node(term.graph, op, axis, Level.SEQUENCE)
        )


@torch.no_grad()
def sum_gradients(weights: Sequence[Tensor], parallel: ParallelContext) -> None:
    """Adds up the weights' gradients over the tensor group. Small ones travel together."""
    small, group = dict[torch.dtype, list[Tensor]](), parallel.tensor_group
    with parallel.clock.doing(Activity.COMMUNICATION) if weights else nullcontext():
        for weight in weights:
            assert weight.grad is not None
            own = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
            if own.is_sparse:
                weight.grad = sparse_sum(own, group)
            elif own.nbytes >= _LARGE_BYTES and own.is_contiguous():
                dist.all_reduce(own, group=group)
            elif own.numel():
                small.setdefault(own.dtype, []).append(own)
        for gradients in small.values():
            total = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(total, group=group)
            for gradient, part in zip(gradients, total.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))


class _Products(NamedTuple):
    group: TokenGroup
    split: TokenSplit
    are_linear: list[bool]
    takers: list[Callable[[Tensor, Tensor], None] | None]

    def matrices(self, weights: Sequence[Any]) -> list[Any]:
        """Returns each weight as inputs x outputs."""
        pairs = zip(weights, self.are_linear, strict=True)
        return [weight.T if is_linear else weight for weight, is_linear in pairs]


def _gathered_products(
    group: TokenGroup,
    split: TokenSplit,
    layers: Sequence[GatheringLayer],
    own: Tensor,
    weights: Sequence[Any],
) -> tuple[Tensor, ...]:
    """`weights` has each layer's weight and bias."""
    products, operands = _Products(group, split, [layer.is_linear for layer in layers], []), []
    for layer, weight, bias in zip(layers, weights[::2], weights[1::2], strict=True):
        owner, taker = original(weight), None
        if layer.take_gradient and own.requires_grad and not has_gradient_hooks(owner):
            taker, weight = partial(layer.take_gradient, owner), weight.detach()
        products.takers.append(taker)
        operands += [weight.to(own.dtype), None if bias is None else bias.to(own.dtype)]
    results: tuple[Tensor, ...] = _GatheredProducts.apply(products, own, *operands)
    return results


class _GatheredProducts(torch.autograd.Function):
    """Linear layers on all of a tensor group's tokens. It keeps only its own, and gathers the rest again.

    Each collective runs beside products that do not need it.
    """

    @staticmethod
    def forward(ctx: Any, products: _Products, own: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        group, split, _, takers = products
        weights, biases = layers[::2], layers[1::2]
        arrival, matrices = group.start_gather(own, split), products.matrices(weights)
        shape = list(own.shape[:-1])
        shape[split.dim] = split.outer * sum(split.counts) * split.inner
        results = [own.new_empty(math.prod(shape), matrix.shape[1]) for matrix in matrices]

        def multiply(rows: Tensor, start: int) -> None:
            for matrix, bias, result in zip(matrices, biases, results, strict=True) if len(rows) else ():
                place = result[start : start + len(rows)]
                torch.mm(rows, matrix, out=place) if bias is None else torch.addmm(
                    bias, rows, matrix, out=place
                )

        first = last = 0
        if math.prod(shape[: split.dim]) * split.outer == 1:  # The rank's own rows are one run of the result.
            first = split.spans[group.index][0].start * math.prod(shape) // max(sum(split.counts), 1)
            last = first + len(_rows(own))
            multiply(_rows(own), first)
        whole = _rows(arrival())
        multiply(whole[:first], 0)
        multiply(whole[last:], last)
        ctx.products, ctx.shape = products, (*shape, own.shape[-1])
        ctx.save_for_backward(own if any(ctx.needs_input_grad[2::2]) or any(takers) else None, *weights)
        return tuple(result.view(*shape, result.shape[1]).detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        products, (own, *weights), (_, for_input, *wanted) = (
            ctx.products,
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        group, split, are_linear, takers = products
        arrival = None if own is None else group.start_gather(own, split)
        rows, departure = list(map(_rows, gradients)), None
        if for_input:
            first, *others = products.matrices(weights)
            term = rows[0] @ first.T
            for gradient, matrix in zip(rows[1:], others, strict=True):
                term.addmm_(gradient, matrix.T)
            departure = group.start_scatter(term.view(ctx.shape), split)
        whole, of_layers = _rows(arrival()) if arrival else None, list[Tensor | None]()
        for at, (gradient, is_linear) in enumerate(zip(rows, are_linear, strict=True)):
            of_weight = None
            if whole is not None and (taker := takers[at]):
                taker(whole, gradient)
            elif whole is not None and wanted[2 * at]:
                of_weight = gradient.T @ whole if is_linear else whole.T @ gradient
            of_layers += [of_weight, gradient.sum(0) if wanted[2 * at + 1] else None]
        return None, departure() if departure else None, *of_layers


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)
