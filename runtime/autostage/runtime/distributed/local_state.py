"""The weights and buffers that one rank holds, and how they relate to the whole model's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.runtime.capture.analysis.tensor_blocks import Split
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.cuda.nccl import copy_from_first, sparse_sum
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.timing.clock import Activity
from autostage.runtime.timing.timeline import GRADIENT_SUMS
from autostage.runtime.torch_private import foreach_mul_, foreach_norm

_SMALL_BYTES = 2**16
"""Gradients below this, such as norms', are added up together."""
_NO_GRADIENT, _DENSE = -1, 100
"""A gradient's layout. Between the two it is the number of sparse dimensions."""


@dataclass
class LocalState:
    parallel: ParallelContext
    tensors: dict[str, torch.Tensor]
    """By the model's own names. Sharded ones are DTensors; tensor-parallel ones are plain local shards."""
    stages: dict[str, list[int]]
    """For every name in the model, the stages that hold it."""
    splits: dict[str, Split] = field(default_factory=dict)

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)}

    def squared_norm(self) -> torch.Tensor:
        """This rank's term of the squared gradient norm: over all ranks each element counts once."""
        plan, gradients, copies = self.parallel.plan, [], []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                replicas = 1 if isinstance(parameter, DTensor) else plan.replicas
                copies.append(len(self.stages[name]) * replicas * (1 if name in self.splits else plan.tensor))
                gradients.append(local_values(parameter.grad))
        if not gradients:
            return torch.zeros((), dtype=torch.float64, device=self.parallel.device)
        norms = torch.stack([norm.float() for norm in foreach_norm(gradients)]).double()
        return (norms.square() / send_to(torch.tensor(copies), norms.device)).sum()

    def scale_gradients(self, factor: float) -> None:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if gradients:
            foreach_mul_([g if g.is_sparse else local_values(g) for g in gradients], factor)

    def copy_buffers_from_first_replica(self) -> None:
        if self.parallel.plan.replicas > 1:
            for tensor in self.tensors.values():
                if not isinstance(tensor, nn.Parameter):
                    copy_from_first(tensor, self.parallel.replica_group)


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class PostBackwardAllReduce:
    """Adds up, after the step, the gradients that DDP and FSDP do not: above all of tied weights."""

    def __init__(self, local: LocalState, names: Collection[str], may_branch: bool = False) -> None:
        """`names` must be the same on every rank. If the model `may_branch`, steps reach other weights."""
        parallel = local.parallel
        by_holders: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in sorted(names):
            if len(local.stages[name]) * parallel.plan.replicas > 1:
                by_holders[tuple(local.stages[name])].append(name)
        self._parallel, self._may_branch = parallel, may_branch
        self._all = [local.tensors.get(name) for _, held in sorted(by_holders.items()) for name in held]
        self._layouts: dict[int, int] = {}
        self._is_settled = not self._all
        self._sums: list[tuple[torch.Tensor, dist.ProcessGroup]] = []
        for stages, held in sorted(by_holders.items()):
            group = parallel.holders(stages)
            if parallel.stage in stages:
                self._sums += [(local.tensors[name], group) for name in held]
        # The copies start equal even if the factory drew from a generator that nothing seeds.
        for parameter, group in self._sums:
            copy_from_first(parameter, group)
        own = by_holders[(parallel.stage,)] if parallel.summation else []
        self._routed = {id(local.tensors[name]) for name in own}

    def run(self) -> None:
        parallel, replicas = self._parallel, self._parallel.plan.replicas
        routed, bundles, waits = [], defaultdict(list), []
        self._agree_on_layouts()
        for parameter, group in self._sums:
            layout, gradient = self._layouts[id(parameter)], parameter.grad
            if layout == _NO_GRADIENT:
                continue
            if layout != _DENSE:
                gradient = _empty_sparse(parameter, layout) if gradient is None else gradient
                with parallel.clock.doing(Activity.RECEIVE, GRADIENT_SUMS):
                    parameter.grad = sparse_sum(gradient / replicas, group)
                continue
            gradient = torch.zeros_like(parameter) if gradient is None else gradient
            parameter.grad = gradient = gradient.to_dense().resolve_conj().contiguous()
            gradient = real_view(gradient)
            if replicas > 1:
                gradient /= replicas
            if id(parameter) in self._routed:
                routed.append(gradient)
            elif gradient.nbytes < _SMALL_BYTES:
                bundles[group, gradient.dtype].append(gradient.view(-1))
            else:
                waits.append(dist.all_reduce(gradient, group=group, async_op=True).wait)
        if self._sums:
            with parallel.clock.doing(Activity.RECEIVE, GRADIENT_SUMS):
                if parallel.summation and routed:
                    parallel.summation.add_up(routed)
                for (group, _), parts in bundles.items():
                    dist.all_reduce(bundle := torch.cat(parts), group=group)
                    torch.split_with_sizes_copy(bundle, [len(part) for part in parts], out=parts)
                for wait in waits:
                    wait()

    def _agree_on_layouts(self) -> None:
        """As in one process, a sum is dense if any term is, and is None if all are."""
        if self._is_settled:
            return
        layouts = torch.tensor([_layout(None if weight is None else weight.grad) for weight in self._all])
        with self._parallel.clock.doing(Activity.IDLE):
            dist.all_reduce(layouts, dist.ReduceOp.MAX, self._parallel.host_group)
        self._layouts = dict(zip(map(id, self._all), layouts.tolist(), strict=True))
        self._is_settled = not self._may_branch and _NO_GRADIENT not in layouts


def real_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _layout(gradient: torch.Tensor | None) -> int:
    if gradient is None:
        return _NO_GRADIENT
    return gradient.sparse_dim() if gradient.is_sparse else _DENSE


def _empty_sparse(weight: torch.Tensor, sparse_dimensions: int) -> torch.Tensor:
    indices = torch.empty(sparse_dimensions, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, *weight.shape[sparse_dimensions:])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
