"""Hosts and switches in network namespaces of their own, with links of a set rate."""

import ctypes
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000
_QUEUE = "burst 96kb latency 50ms"
"""The bucket holds one of the kernel's largest packets."""


class Host(NamedTuple):
    """One emulated machine, with its network namespace and address."""

    name: str
    rack: int
    namespace: str
    address: str
    interface: str

    def enter(self) -> None:
        """Moves the calling thread here, and with it the threads that it starts afterwards."""
        with Path("/run/netns", self.namespace).open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter the namespace {self.namespace}")
        os.environ["GLOO_SOCKET_IFNAME"] = self.interface


def _run(command: str) -> str:
    result = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"`{command}` failed; this needs root and iproute2: {result.stderr.strip()}")
    return result.stdout


def _namespace(name: str, stack: ExitStack) -> str:
    name = f"autostage-{os.getpid()}-{name}"
    _run(f"ip netns add {name}")
    stack.callback(_run, f"ip netns delete {name}")
    _run(f"ip -n {name} link set lo up")
    return name


def _limit(namespace: str, interface: str, megabits: float) -> None:
    """What leaves the interface."""
    _run(f"ip -n {namespace} link set {interface} up")
    _run(f"tc -n {namespace} qdisc add dev {interface} root tbf rate {megabits}mbit {_QUEUE}")


@dataclass
class Network:
    """The emulated hosts of one layout: workers, and `points` for aggregators."""

    workers: list[Host]
    points: list[Host]
    switches: str | None = None
    slowest: list[str] = field(default_factory=list)
    """The switches' ends of the slowest links that the workers' traffic must take."""

    def bytes_on_slowest(self) -> list[int]:
        """So far, for each direction of each."""
        if self.switches is None:
            return []
        links = json.loads(_run(f"ip -n {self.switches} -s -j link show"))
        counted = (link["stats64"] for link in links if link["ifname"] in self.slowest)
        return [counters[way]["bytes"] for counters in counted for way in ("rx", "tx")]


@contextmanager
def loopback(workers: int) -> Iterator[Network]:
    with ExitStack() as stack:
        host = Host("local", 0, _namespace("local", stack), "127.0.0.1", "lo")
        yield Network([host] * workers, [host])


@contextmanager
def switched(workers: int, points: int, megabits: float, uplink_megabits: float | None) -> Iterator[Network]:
    """With an uplink there are two racks, and each has half of the workers and half of the points."""
    racks = 2 if uplink_megabits else 1
    with ExitStack() as stack:
        switches = _namespace("switches", stack)
        for rack in range(racks):
            _run(f"ip -n {switches} link add rack{rack} up type bridge")
        if uplink_megabits:
            _run(f"ip -n {switches} link add uplink0 type veth peer name uplink1")
            for rack in range(racks):
                _run(f"ip -n {switches} link set uplink{rack} master rack{rack}")
                _limit(switches, f"uplink{rack}", uplink_megabits)

        def host(name: str, rack: int, number: int) -> Host:
            namespace, address = _namespace(name, stack), f"10.0.0.{number}"
            _run(f"ip -n {switches} link add {name} type veth peer name eth0 netns {namespace}")
            _run(f"ip -n {switches} link set {name} master rack{rack}")
            _run(f"ip -n {namespace} address add {address}/24 dev eth0")
            _limit(switches, name, megabits)
            _limit(namespace, "eth0", megabits)
            return Host(name, rack, namespace, address, "eth0")

        ranks = [host(f"worker-{i}", i * racks // workers, 1 + i) for i in range(workers)]
        others = [host(f"point-{i}", i * racks // points, 101 + i) for i in range(points)]
        yield Network(ranks, others, switches, ["uplink0"] if uplink_megabits else [h.name for h in ranks])
