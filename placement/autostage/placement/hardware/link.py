"""The speed of one connection."""

from typing import NamedTuple

from autostage.api.hardware.topology import Speed


class Link(NamedTuple):
    """The bandwidth and latency of a connection."""

    bytes_per_second: float
    latency_seconds: float

    def shared_by(self, senders: float) -> "Link":
        return Link(self.bytes_per_second / senders, self.latency_seconds)


LOOPBACK = Link(4e9, 200e-6)
"""The link between CPU ranks, and between pods on one node, where NCCL uses neither NVLink nor shared
memory."""
GLOO_RING = Link(0.8e9, 2e-3)
"""A step of a collective on a core that sends, receives and adds, and shares its time with gloo's threads."""
GLOO_MESSAGE = Link(2e9, 1.5e-3)
"""The CPU time that a message takes at either end."""


def link_of(measured: Speed | None, usual: Link) -> Link:
    return Link(measured.bytes_per_second, measured.latency_seconds) if measured else usual
