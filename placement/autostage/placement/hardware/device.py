"""How fast one device is."""

import math
from dataclasses import dataclass, replace

from autostage.placement.hardware.link import GLOO_MESSAGE, GLOO_RING, Link


@dataclass(frozen=True, order=True)
class Device:
    """The speed and memory of one GPU or CPU device: rates that training reaches, not a data sheet's."""

    flops_per_second: float
    bytes_per_second: float
    op_seconds: float
    """Python and dispatch, for each op in each direction."""
    update_seconds_per_byte: float
    """An AdamW step, for each byte of parameters."""
    memory_bytes: int | None
    """None where ranks draw on their node's free memory."""
    is_cpu: bool
    name: str
    """The product, or `cpu`."""
    cores: float = 0
    """This and the next two are for CPU devices. All those of one topology have the same gloo links."""
    gloo_ring: Link = GLOO_RING
    gloo_message: Link = GLOO_MESSAGE
    fp32_flops_per_second: float = math.inf
    """A GPU's rate for the products that stay in fp32 whatever the job's precision."""


def slowest(devices: set[Device]) -> Device:
    """Returns a device with the worst of each figure, since the ranks of one stage wait for each other."""
    if len(devices) == 1:
        return next(iter(devices))
    return replace(
        min(devices, key=lambda device: (device.flops_per_second, device.bytes_per_second, device.name)),
        bytes_per_second=min(device.bytes_per_second for device in devices),
        fp32_flops_per_second=min(device.fp32_flops_per_second for device in devices),
        op_seconds=max(device.op_seconds for device in devices),
        update_seconds_per_byte=max(device.update_seconds_per_byte for device in devices),
        memory_bytes=min((d.memory_bytes for d in devices if d.memory_bytes is not None), default=None),
    )
