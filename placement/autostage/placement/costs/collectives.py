"""The time of transfers and collectives on a link that nothing else uses."""

from autostage.placement.costs.ranges import Amount
from autostage.placement.hardware.link import Link


def transfer(link: Link, size_bytes: Amount, messages: Amount = 1) -> Amount:
    return link.latency_seconds * messages + size_bytes / link.bytes_per_second


def all_gather(link: Link, ranks: int, size_bytes: Amount, calls: Amount = 1) -> Amount:
    """Returns the time around a ring; `size_bytes` is the whole result. A reduce-scatter takes as long."""
    return (ranks - 1) * transfer(link, size_bytes / ranks, calls)


def all_reduce(link: Link, ranks: int, size_bytes: Amount, calls: Amount = 1) -> Amount:
    return 2 * all_gather(link, ranks, size_bytes, calls)
