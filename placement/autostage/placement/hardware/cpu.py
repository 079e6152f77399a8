"""How fast a CPU device is."""

from dataclasses import replace

from autostage.api.hardware.topology import InnerLinks, Node, Speed
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link, link_of

_CORE = Device(
    flops_per_second=70e9,
    bytes_per_second=8e9,
    op_seconds=10e-6,
    update_seconds_per_byte=0.35e-9,
    memory_bytes=None,
    is_cpu=True,
    name="cpu",
)


def cpu_device(node: Node, measured: InnerLinks | None = None) -> Device:
    cores = max(node.cores_per_device, 0.001)
    # Threads share caches and memory channels, and Python runs on one of them.
    speed = min(cores, cores**0.8)
    return replace(
        _CORE,
        flops_per_second=_CORE.flops_per_second * speed,
        bytes_per_second=_CORE.bytes_per_second * speed,
        op_seconds=_CORE.op_seconds / min(cores, 1),
        update_seconds_per_byte=_CORE.update_seconds_per_byte / speed,
        memory_bytes=node.device_memory_bytes,
        cores=cores,
        gloo_ring=_while_training(measured.ring if measured else None, _CORE.gloo_ring),
        gloo_message=_while_training(measured.message if measured else None, _CORE.gloo_message),
    )


def _while_training(measured: Speed | None, usual: Link) -> Link:
    """Returns the measured link with at least the usual latency.

    A probe's cores are idle. In training, gloo's threads must first take the core from the model.
    """
    link = link_of(measured, usual)
    return link._replace(latency_seconds=max(link.latency_seconds, usual.latency_seconds))
