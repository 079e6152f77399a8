"""The weights and buffers that one rank holds, and how they relate to the whole model's."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.runtime.capture.analysis.tensor_blocks import ShardedDim
from autostage.runtime.cuda.devices import send_to
from autostage.runtime.cuda.nccl import copy_from_first
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.torch_private import foreach_mul_, foreach_norm


@dataclass
class LocalState:
    """The parameters and buffers that this rank holds, and how each is divided among the ranks."""

    parallel: ParallelContext
    tensors: dict[str, torch.Tensor]
    """By the model's own names. Each has the shape of this rank's part in its tensor and expert group, and is
    a DTensor if that part is sharded further."""
    stages: dict[str, list[int]]
    """For every name in the model, the stages that hold it."""
    splits: dict[str, ShardedDim] = field(default_factory=dict)
    experts: Collection[str] = frozenset()
    """The weights of which each rank of an expert group has one run of dimension 0."""

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)}

    def is_split(self, name: str) -> bool:
        """Whether `tensors[name]` has a smaller shape than the model's weight."""
        return name in self.splits or name in self.experts

    def ranks_per_copy(self, name: str) -> int:
        """Returns how many neighbouring gradient ranks hold different parts of one of `tensors`."""
        plan = self.parallel.plan
        shards = plan.shard_ranks if isinstance(self.tensors[name], DTensor) else 1
        return max(shards, plan.expert if name in self.experts else 1)

    def squared_norm(self) -> torch.Tensor:
        """Returns this rank's term of the squared gradient norm. Over all ranks, each element counts once."""
        dims, gradients, copies = self.parallel.dims, [], []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                replicas = dims.gradient_ranks // self.ranks_per_copy(name)
                copies.append(len(self.stages[name]) * replicas * (1 if name in self.splits else dims.tensor))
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
        if self.parallel.dims.gradient_ranks > 1:
            for tensor in self.tensors.values():
                if not isinstance(tensor, nn.Parameter):
                    copy_from_first(tensor, self.parallel.gradient_group)


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def real_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
