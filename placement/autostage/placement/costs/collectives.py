"""The time of transfers and collectives on a link that nothing else uses."""

import numpy as np

from autostage.placement.costs.ranges import Amount
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link

UNHIDDEN = 0.2
"""Overlap is never perfect: the first gather and the last bucket of gradients are always waited for."""


def transfer(link: Link, size_bytes: Amount, messages: Amount = 1) -> Amount:
    return link.latency_seconds * messages + size_bytes / link.bytes_per_second


def ring_part(ranks: int) -> float:
    """Returns the part of a whole value that each rank sends in an all-gather, or in a reduce-scatter."""
    return (ranks - 1) / ranks


def all_gather(link: Link, ranks: int, size_bytes: Amount, calls: Amount = 1) -> Amount:
    """Returns the time around a ring; `size_bytes` is the whole result. A reduce-scatter takes as long."""
    return (ranks - 1) * transfer(link, size_bytes / ranks, calls)


def all_reduce(link: Link, ranks: int, size_bytes: Amount, calls: Amount = 1) -> Amount:
    return 2 * all_gather(link, ranks, size_bytes, calls)


def gather_on(device: Device, link: Link, ranks: int, size_bytes: Amount, calls: Amount = 1) -> Amount:
    """Like `all_gather`, at the pace of the device's own library if that is slower than the link."""
    return sending_on(device, link, (ranks - 1) * size_bytes / ranks, (ranks - 1) * calls)


def sending_on(device: Device, link: Link, size_bytes: Amount, messages: Amount) -> Amount:
    """Returns the time in which a rank sends its part of some collectives."""
    seconds = transfer(link, size_bytes, messages)
    return np.maximum(seconds, transfer(device.gloo_ring, size_bytes, messages)) if device.is_cpu else seconds


def unhidden(device: Device, traffic: Amount, compute: Amount) -> Amount:
    """Returns the time that traffic adds to the compute that it overlaps. On a CPU both need the core."""
    return traffic if device.is_cpu else np.maximum(traffic - compute, UNHIDDEN * traffic)
