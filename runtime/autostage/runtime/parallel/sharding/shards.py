"""A weight that is divided among the ranks of a shard group."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from autostage.api.documents.sharding import shard_dimension
from autostage.runtime.distributed.local_state import LocalState, local_values


class ShardedWeight:
    """This rank's shard of a weight. Its `parameter` is a DTensor like those of FSDP2.

    The weight is what the chunks read, so under tensor or expert parallelism it is a part of the model's.
    """

    def __init__(self, whole: torch.Tensor, mesh: DeviceMesh) -> None:
        """Takes the shard from `whole`, which keeps its shape and loses its values."""
        self._mesh, self.group, self.shape = mesh, mesh.get_group(), whole.shape
        self.ranks, self.index = mesh.size(), mesh.get_local_rank()
        self.dimension = shard_dimension(whole.shape, self.ranks)
        self._rows = -(-whole.shape[self.dimension] // self.ranks)
        self.padded_numel = math.prod(self._with_rows(self._rows))
        """The elements of a full shard. The last shards along dimension 0 may have fewer."""
        start = min(self._rows * self.index, whole.shape[self.dimension])
        own = whole.detach().narrow(
            self.dimension, start, min(self._rows, whole.shape[self.dimension] - start)
        )
        own = own.clone(memory_format=torch.contiguous_format)
        self._own_shape = own.shape
        self.parameter = nn.Parameter(self.as_dtensor(own), whole.requires_grad)
        vars(self.parameter).update(vars(whole))  # An optimizer factory may read these.
        whole.data = whole.new_zeros(()).expand_as(whole)

    @property
    def values(self) -> torch.Tensor:
        return local_values(self.parameter)

    def by_rank(self, padded: torch.Tensor) -> torch.Tensor:
        """Returns a view of the whole weight's padded elements, whose first index is the shard's rank."""
        whole = padded.view(self._with_rows(self._rows * self.ranks))
        return whole.unflatten(self.dimension, (self.ranks, self._rows)).movedim(self.dimension, 0)

    def unpadded(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns a view of `padded_numel` elements in the shape of this rank's shard."""
        return flat[: self._own_shape.numel()].view(self._own_shape)

    def as_dtensor(self, own: torch.Tensor) -> DTensor:
        strides = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(own, self._mesh, [Shard(self.dimension)], shape=self.shape, stride=strides)

    def _with_rows(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.dimension], rows, *self.shape[self.dimension + 1 :])


def shard_weights(
    local: LocalState, names: Iterable[str], allocate: Callable[[torch.Tensor], None]
) -> dict[str, ShardedWeight]:
    """Replaces the named tensors of `local` with their shards.

    `allocate` puts a weight on the device. Only one is whole there at a time.
    """
    parallel, shards = local.parallel, {}
    dense, experts = (
        DeviceMesh.from_group(group, parallel.device.type)
        for group in (parallel.shard_group, parallel.expert_shard_group)
    )
    for name in names:
        allocate(local.tensors[name])
        shards[name] = ShardedWeight(local.tensors[name], experts if name in local.experts else dense)
        local.tensors[name] = shards[name].parameter
    return shards
