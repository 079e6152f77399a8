"""Where a rank's tensors lie in the whole model's."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from autostage.runtime.capture.tensor_blocks import Split
from autostage.runtime.parallel.share import Share


def take_shard(tensor: torch.Tensor, split: Split, shard: int, degree: int) -> torch.Tensor:
    dimension = split.dimension
    parts = tensor.unflatten(dimension, (split.groups, degree, -1))
    return parts.select(dimension + 1, shard).flatten(dimension, dimension + 1).clone().contiguous()


def gather_shards(tensor: torch.Tensor, split: Split, group: dist.ProcessGroup) -> torch.Tensor:
    shards = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(shards, tensor, group)
    dimension = split.dimension
    runs = [shard.unflatten(dimension, (split.groups, -1)) for shard in shards]
    return torch.stack(runs, dimension + 1).flatten(dimension, dimension + 2)


def saved_names(share: Share) -> list[str]:
    return [name for name in share.tensors if share.stages[name][0] == share.groups.stage]


def assemble(share: Share, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a parameter, or of optimizer state shaped like it. The whole stage must call this."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    if name in share.splits and tensor.ndim:
        tensor = gather_shards(tensor, share.splits[name], share.groups.tensor)
    return tensor


def localise(share: Share, name: str, whole: torch.Tensor) -> torch.Tensor:
    """The inverse of `assemble`; it needs no peer."""
    groups, held = share.groups, share.tensors[name]
    if name in share.splits:
        whole = take_shard(whole, share.splits[name], groups.shard, groups.plan.tensor)
    whole = whole.to(groups.device)
    if isinstance(held, DTensor):
        return distribute_tensor(whole, held.device_mesh, held.placements, src_data_rank=None).clone()
    return whole
