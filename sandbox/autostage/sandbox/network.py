"""Gives each sandbox a part of 127.0.0.0/8, all of which Linux routes to loopback without set-up."""

import errno
import ipaddress
import socket
from collections.abc import Container
from dataclasses import dataclass, field

from autostage.api.errors import UserError

API_ADDRESS = "127.0.0.1"
NODE_PORT = 20250


def free_ports(address: str, count: int) -> list[int]:
    sockets = [socket.create_server((address, 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        # Left in TIME_WAIT, a port goes to nobody who asks for any port, yet a server may bind it by number.
        with held, socket.create_connection(held.getsockname()):
            held.accept()[0].close()
    return ports


@dataclass
class LoopbackNetwork:
    """One sandbox's subnet, with the addresses of its API server, nodes and pods."""

    subnet: ipaddress.IPv4Network
    listener: socket.socket
    """Serves pod logs. While it is bound, no other sandbox can take the subnet."""
    api_port: int
    _last_index: int = field(default=0, init=False)

    @classmethod
    def claim(cls) -> "LoopbackNetwork":
        for octet in range(100, 255):
            subnet = ipaddress.IPv4Network(f"127.{octet}.0.0/16")
            try:
                listener = socket.create_server((str(subnet[1]), NODE_PORT))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return cls(subnet, listener, free_ports(API_ADDRESS, 1)[0])
        raise UserError(f"port {NODE_PORT} is taken on every loopback address; stop what listens on it")

    @property
    def node_ip(self) -> str:
        return str(self.subnet[1])

    @property
    def api_url(self) -> str:
        return f"https://{API_ADDRESS}:{self.api_port}"

    def next_pod_ip(self, taken: Container[str]) -> str:
        """Returns a free address. Each is reused as late as possible, so that a stale peer finds nobody."""
        while True:
            self._last_index = self._last_index % (self.subnet.num_addresses - 258) + 1
            if (address := str(self.subnet[256 + self._last_index])) not in taken:
                return address
