"""`StageHardware`: what a stage's times depend on, beside its ops and its config."""

from dataclasses import dataclass

from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import LOOPBACK, Link


@dataclass(frozen=True, kw_only=True)
class GroupLinks:
    """The links within the groups that a config makes of a stage's gradient ranks."""

    context_link: Link = LOOPBACK
    expert_link: Link = LOOPBACK
    shard_link: Link = LOOPBACK
    """Among the ranks that share one copy of the weights."""
    copy_link: Link = LOOPBACK
    """Among the ranks that hold the same shard of different copies."""
    expert_shard_link: Link = LOOPBACK
    expert_copy_link: Link = LOOPBACK


@dataclass(frozen=True)
class StageHardware(GroupLinks):
    """The device that a stage runs on, and the links that each kind of its traffic takes."""

    device: Device
    tensor_link: Link
    replica_link: Link
    """Among all its gradient ranks."""
    entry_link: Link
    exit_link: Link
    tied_link: Link
