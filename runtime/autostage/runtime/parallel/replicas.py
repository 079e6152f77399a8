"""DDP, as both engines use it."""

import inspect

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autostage.runtime.gradients.hooks import attach
from autostage.runtime.parallel.groups import Groups

_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # renamed after torch 2.11
    if name in inspect.signature(DistributedDataParallel).parameters
)


def replicated(module: nn.Module, groups: Groups, may_leave_weights_unused: bool = False) -> nn.Module:
    """Each replica keeps its own running statistics. The first one's are evaluated and saved."""
    bucket_bytes = groups.plan.exchange.bucket_bytes
    wrapped = DistributedDataParallel(
        module,
        process_group=groups.replicas,
        bucket_cap_mb=bucket_bytes and max(bucket_bytes >> 20, 1),
        gradient_as_bucket_view=True,
        find_unused_parameters=may_leave_weights_unused,
        **{_SYNC_BUFFERS: False},  # type: ignore[arg-type]
    )
    attach(wrapped, groups)
    return wrapped
