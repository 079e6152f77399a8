"""The weights and buffers that one rank holds, and how they relate to the whole model's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.runtime.capture.tensor_blocks import Split
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.cuda.nccl import copy_from_first
from autostage.runtime.measuring.clock import Activity
from autostage.runtime.measuring.timeline import GRADIENT_SUMS
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.torch_private import foreach_mul_, foreach_norm

_SMALL_BYTES = 2**16
"""Gradients below this, such as norms', are added up together."""


@dataclass
class Share:
    groups: Groups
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
        plan, gradients, copies = self.groups.plan, [], []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                replicas = 1 if isinstance(parameter, DTensor) else plan.replicas
                copies.append(len(self.stages[name]) * replicas * (1 if name in self.splits else plan.tensor))
                gradients.append(local_values(parameter.grad))
        if not gradients:
            return torch.zeros((), dtype=torch.float64, device=self.groups.device)
        norms = torch.stack([norm.float() for norm in foreach_norm(gradients)]).double()
        return (norms.square() / send_to(torch.tensor(copies), norms.device)).sum()

    def scale_gradients(self, factor: float) -> None:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if gradients:
            foreach_mul_([g if g.is_sparse else local_values(g) for g in gradients], factor)

    def copy_buffers_from_first_replica(self) -> None:
        if self.groups.plan.replicas > 1:
            for tensor in self.tensors.values():
                if not isinstance(tensor, nn.Parameter):
                    copy_from_first(tensor, self.groups.replicas)


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class GradientSums:
    """Adds up, after the step, the gradients that DDP and FSDP do not: above all of tied weights."""

    def __init__(self, share: Share, names: Collection[str]) -> None:
        """`names` must be the same on every rank."""
        groups = share.groups
        by_holders: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in sorted(names):
            if len(share.stages[name]) * groups.plan.replicas > 1:
                by_holders[tuple(share.stages[name])].append(name)
        self._groups = groups
        self._sums: list[tuple[torch.Tensor, dist.ProcessGroup]] = []
        for stages, held in sorted(by_holders.items()):
            group = groups.holders(stages)
            if groups.stage in stages:
                self._sums += [(share.tensors[name], group) for name in held]
        # The copies start equal even if the factory drew from a generator that nothing seeds.
        for parameter, group in self._sums:
            copy_from_first(parameter, group)
        own = by_holders[(groups.stage,)] if groups.summation else []
        self._routed = {id(share.tensors[name]) for name in own}

    def run(self) -> None:
        groups, replicas = self._groups, self._groups.plan.replicas
        routed, bundles, waits = [], defaultdict(list), []
        for parameter, group in self._sums:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = gradient = gradient.to_dense().contiguous()
            if replicas > 1:
                gradient /= replicas
            if id(parameter) in self._routed:
                routed.append(gradient)
            elif gradient.nbytes < _SMALL_BYTES:
                bundles[group, gradient.dtype].append(gradient.view(-1))
            else:
                waits.append(dist.all_reduce(gradient, group=group, async_op=True).wait)
        if self._sums:
            with groups.clock.doing(Activity.RECEIVE, GRADIENT_SUMS):
                if groups.summation and routed:
                    groups.summation.add_up(routed)
                for (group, _), parts in bundles.items():
                    dist.all_reduce(bundle := torch.cat(parts), group=group)
                    torch.split_with_sizes_copy(bundle, [len(part) for part in parts], out=parts)
                for wait in waits:
                    wait()
