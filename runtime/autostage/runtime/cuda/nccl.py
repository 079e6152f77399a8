"""Chooses NCCL for GPUs, and makes up for what it lacks and gloo has: some dtypes, and sparse sums."""

import torch
import torch.distributed as dist

_DTYPES = {
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
}

# Renamed after torch 2.11.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def as_nccl_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the contiguous tensor itself, or a view of its bytes if NCCL lacks its dtype."""
    return tensor if tensor.dtype in _DTYPES else tensor.view(-1).view(torch.uint8)


def copy_from_first(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Broadcasts from the group's first rank, in any dtype and strides, unless sparse or expanded."""
    if tensor.layout == torch.strided and tensor.numel() and 0 not in tensor.stride():
        dense = tensor.data.contiguous()
        dist.broadcast(as_nccl_dtype(dense), group=group, group_src=0)
        if not tensor.is_contiguous():
            tensor.data.copy_(dense)


def sparse_sum(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns the sum of a sparse tensor over the group, by gathering all ranks' entries."""
    own = tensor.coalesce()
    most = torch.tensor(own.values().shape[0], device=own.device)
    counts = [torch.empty_like(most) for _ in range(group.size())]
    dist.all_gather(counts, most, group)
    sizes = torch.stack(counts).tolist()

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        padded = torch.cat([rows, rows.new_zeros(max(sizes) - len(rows), *rows.shape[1:])])
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    indices, values = gathered(own.indices().T).T, gathered(own.values())
    return torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
