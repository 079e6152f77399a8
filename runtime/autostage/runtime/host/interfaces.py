"""Points gloo and NCCL at the network that the pod's address is on."""

import os

import psutil


def use_interface_of(address: str) -> None:
    """Selects the interface that has `address`, unless the user has chosen one.

    On a host's network, gloo may otherwise choose loopback, and NCCL a container's bridge.
    """
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # Without the sign it is a prefix.
