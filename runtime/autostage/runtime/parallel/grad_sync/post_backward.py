"""Sums, after the backward passes, the gradients that DDP and FSDP do not."""

from collections import defaultdict
from collections.abc import Collection

import torch
import torch.distributed as dist

from autostage.runtime.cuda.nccl import copy_from_first, sparse_sum
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState, real_view
from autostage.runtime.parallel.grad_sync.exchange import GradSync
from autostage.runtime.timing.clock import Activity
from autostage.runtime.timing.timeline import GRADIENT_SUMS

_SMALL_BYTES = 2**16
"""Gradients below this, such as norms', are added up together."""
_NO_GRADIENT, _DENSE = -1, 100
"""A gradient's layout. Between the two it is the number of sparse dimensions."""


class PostBackwardAllReduce:
    """All-reduces tied weights over their stages, and other weights that no wrapper manages.

    Each sum is divided by all gradient ranks. That holds for experts too, which fewer ranks hold, since
    a rank's gradient has the terms of its whole expert group.
    """

    def __init__(
        self, local: LocalState, grad_sync: GradSync, names: Collection[str], may_branch: bool = False
    ) -> None:
        """`names` must be the same on every rank. With `may_branch`, steps may reach other weights."""
        parallel = local.parallel
        by_holders: dict[tuple[tuple[int, ...], int], list[str]] = defaultdict(list)
        for name in sorted(names):
            if len(local.stages[name]) * parallel.dims.gradient_ranks > 1:
                ranks_per_copy = parallel.plan.expert if name in local.experts else 1
                by_holders[tuple(local.stages[name]), ranks_per_copy].append(name)
        self._parallel, self._may_branch = parallel, may_branch
        self._hierarchical = grad_sync.hierarchical
        self._all = [local.tensors.get(name) for _, held in sorted(by_holders.items()) for name in held]
        self._layouts: dict[int, int] = {}
        self._is_settled = not self._all
        self._sums: list[tuple[torch.Tensor, dist.ProcessGroup]] = []
        for (stages, ranks_per_copy), held in sorted(by_holders.items()):
            group = _group_of_holders(parallel, stages, ranks_per_copy)
            if parallel.stage in stages:
                self._sums += [(local.tensors[name], group) for name in held]
        # The copies start equal even if the factory drew from a generator that nothing seeds.
        for parameter, group in self._sums:
            copy_from_first(parameter, group)
        own = by_holders[(parallel.stage,), 1] if self._hierarchical else []
        self._routed = {id(local.tensors[name]) for name in own}

    def run(self) -> None:
        parallel, replicas = self._parallel, self._parallel.dims.gradient_ranks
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
            if group.size() == 1:
                continue
            if id(parameter) in self._routed:
                routed.append(gradient)
            elif gradient.nbytes < _SMALL_BYTES:
                bundles[group, gradient.dtype].append(gradient.view(-1))
            else:
                waits.append(dist.all_reduce(gradient, group=group, async_op=True).wait)
        if self._sums:
            with parallel.clock.doing(Activity.RECEIVE, GRADIENT_SUMS):
                if self._hierarchical and routed:
                    self._hierarchical.sum_now(routed)
                for (group, _), parts in bundles.items():
                    dist.all_reduce(bundle := torch.cat(parts), group=group)
                    torch.split_with_sizes_copy(bundle, [len(part) for part in parts], out=parts)
                for wait in waits:
                    wait()

    def _agree_on_layouts(self) -> None:
        """Agrees on each sum's layout. As in one process, it is dense if any term is, and None if all are."""
        if self._is_settled:
            return
        layouts = torch.tensor([_layout(None if weight is None else weight.grad) for weight in self._all])
        with self._parallel.clock.doing(Activity.IDLE):
            dist.all_reduce(layouts, dist.ReduceOp.MAX, self._parallel.host_group)
        self._layouts = dict(zip(map(id, self._all), layouts.tolist(), strict=True))
        self._is_settled = not self._may_branch and _NO_GRADIENT not in layouts


def _group_of_holders(
    parallel: ParallelContext, stages: Collection[int], ranks_per_copy: int
) -> dist.ProcessGroup:
    """Returns the ranks of these stages that hold the same part of a weight. All ranks must call it."""
    dims = parallel.dims
    if len(stages) == 1:
        return parallel.copy_group(ranks_per_copy)
    return parallel.new_group(
        [rank for rank in ranks[offset::ranks_per_copy] if dims.position(rank).stage in stages]
        for ranks in dims.groups("stage", "replica", "context")
        for offset in range(ranks_per_copy)
    )


def _layout(gradient: torch.Tensor | None) -> int:
    if gradient is None:
        return _NO_GRADIENT
    return gradient.sparse_dim() if gradient.is_sparse else _DENSE


def _empty_sparse(weight: torch.Tensor, sparse_dimensions: int) -> torch.Tensor:
    indices = torch.empty(sparse_dimensions, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, *weight.shape[sparse_dimensions:])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
