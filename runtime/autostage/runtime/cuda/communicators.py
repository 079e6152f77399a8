"""Makes NCCL's communicators at start-up.

NCCL allocates memory for a group on its first use, by when torch's allocator may hold all of the GPU.
"""

import torch
import torch.distributed as dist


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """Makes the group's communicator. It blocks, so all ranks must connect their groups in the same order."""
    if device.type == "cuda" and dist.get_world_size(group) > 1:  # It is -1 for a rank that is no member.
        token = torch.zeros(1, device=device)
        dist.all_reduce(token, group=group)
        # Each of NCCL's algorithms connects by itself. Large messages take the ring, as every broadcast does.
        dist.broadcast(token, group=group, group_src=0)


def connect_all_pairs(group: dist.ProcessGroup, device: torch.device) -> None:
    """For an all-to-all, which needs buffers for each pair of ranks that `connect` does not make."""
    if device.type == "cuda":
        sent, received = torch.zeros(2, group.size(), device=device)
        dist.all_to_all_single(received, sent, group=group)
