"""A pipeline stage's weights, divided between its replicas and gathered once for each step.

FSDP2 would hold the stage's gradients three times over, in bf16, in fp32 and in one flat buffer, and takes
one dtype for all its weights. The parameters here are DTensors like its own.
"""

from collections.abc import Callable, Collection, Mapping

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from autostage.api.documents.sharding import shard_dimension
from autostage.runtime.cuda.nccl import as_nccl_dtype
from autostage.runtime.distributed.local_state import LocalState, local_values, real_view
from autostage.runtime.timing.clock import Activity

# Renamed after torch 2.11.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class ShardedStage:
    """Shards a stage's weights over its replicas, gathers them for a step, and reduce-scatters gradients."""

    def __init__(
        self,
        local: LocalState,
        names: Collection[str],
        trained: Collection[str],
        allocate: Callable[[torch.Tensor], None],
    ) -> None:
        """Replaces the named tensors of `local`. Those that are `trained` get a gradient in each step.

        `allocate` puts a weight on the device. Only one is whole there at a time.
        """
        self._parallel, self._trained = local.parallel, trained
        self._mesh = DeviceMesh.from_group(local.parallel.gradient_group, local.parallel.device.type)
        self._weights: dict[str, nn.Parameter] = {}
        for name in names:
            allocate(local.tensors[name])
            self._weights[name] = self._sharded(local.tensors[name])
        local.tensors.update(self._weights)

    def gather(self, in_bf16: Collection[str] = ()) -> dict[str, torch.Tensor]:
        """Returns the whole weights. Their gradients accumulate in the parameter's own dtype."""
        parallel, gathered, works = self._parallel, {}, []
        with parallel.clock.doing(Activity.COMMUNICATION):
            for name, weight in self._weights.items():
                dimension, rows = self._shard_layout(weight)
                own = local_values(weight).movedim(dimension, 0)
                dtype = torch.bfloat16 if name in in_bf16 else weight.dtype
                shards = own.new_empty(parallel.dims.gradient_ranks, rows, *own.shape[1:], dtype=dtype)
                shards[parallel.gradient_rank, : len(own)] = own
                whole, part = (
                    as_nccl_dtype(tensor.view(-1)) for tensor in (shards, shards[parallel.gradient_rank])
                )
                works.append(_all_gather(whole, part, parallel.gradient_group, async_op=True))
                gathered[name] = shards.flatten(0, 1)[: weight.shape[dimension]].movedim(0, dimension)
            for name, weight in self._weights.items():
                works.pop(0).wait()
                gathered[name] = gathered[name].contiguous().detach()
                if name in self._trained:
                    gathered[name].requires_grad_().grad_dtype = weight.dtype
        return gathered

    def reduce(self, gradients: dict[str, torch.Tensor | None]) -> None:
        """Gives each parameter its part of the replicas' mean, and lets go of the whole gradient."""
        parallel, replicas = self._parallel, self._parallel.dims.gradient_ranks
        with parallel.clock.doing(Activity.COMMUNICATION):
            for name in [name for name in self._weights if name in self._trained]:
                weight, whole = self._weights[name], gradients.pop(name)
                dimension, rows = self._shard_layout(weight)
                own = local_values(weight).movedim(dimension, 0)
                whole = (own.new_zeros(weight.shape) if whole is None else whole.to_dense()).movedim(
                    dimension, 0
                )
                if missing := rows * replicas - len(whole):
                    whole = F.pad(whole, [0, 0] * (weight.ndim - 1) + [0, missing])
                part = own.new_empty(rows, *own.shape[1:])
                _reduce_scatter(
                    real_view(part),
                    real_view(whole.resolve_conj().contiguous()),
                    group=parallel.gradient_group,
                )
                mean = part[: len(own)].div_(replicas).movedim(0, dimension).contiguous()
                weight.grad = self._as_dtensor(mean, weight)

    def gradients_in(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
        return {name: state[name].grad for name in self._weights}

    def _sharded(self, whole: torch.Tensor) -> nn.Parameter:
        (dimension, rows), replica = self._shard_layout(whole), self._parallel.gradient_rank
        own = (
            whole.detach().movedim(dimension, 0)[rows * replica : rows * (replica + 1)].movedim(0, dimension)
        )
        own = own.to(self._parallel.device, memory_format=torch.contiguous_format, copy=True)
        sharded = nn.Parameter(self._as_dtensor(own, whole), whole.requires_grad)
        vars(sharded).update(vars(whole))  # An optimizer factory may read these.
        # The model still has the parameter, and its shape is asked for.
        whole.data = whole.new_zeros(()).expand_as(whole)
        return sharded

    def _as_dtensor(self, own: torch.Tensor, whole: torch.Tensor) -> DTensor:
        strides, placement = (
            torch.empty(whole.shape, device="meta").stride(),
            Shard(self._shard_layout(whole)[0]),
        )
        return DTensor.from_local(own, self._mesh, [placement], shape=whole.shape, stride=strides)

    def _shard_layout(self, weight: torch.Tensor) -> tuple[int, int]:
        """Returns the sharded dimension, and the rows of each shard. The last shards may have fewer."""
        replicas = self._parallel.dims.gradient_ranks
        dimension = shard_dimension(weight.shape, replicas)
        return dimension, -(-weight.shape[dimension] // replicas)
