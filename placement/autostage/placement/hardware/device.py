"""How fast one device is."""

import math
from dataclasses import dataclass, replace

from autostage.placement.hardware.link import GLOO_MESSAGE, GLOO_RING, Link


@dataclass(frozen=True, order=True)
class Device:
    """Rates that training reaches, not the peaks on a data sheet."""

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
    """Of a CPU device, as are the two below. All CPU devices of one topology have the same two."""
    gloo_ring: Link = GLOO_RING
    gloo_message: Link = GLOO_MESSAGE
    fp32_flops_per_second: float = math.inf
    """Of a GPU, for the products that stay in fp32 whatever the job's precision."""


def slowest(devices: set[Device]) -> Device:
    """Ranks of one stage wait for each other, so a mixed stage has the worst of each figure."""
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
