"""The standard streams of a command that runs in a pod, as with `kubectl exec -i`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import websocket

from autostage.api.errors import UserError
from autostage.cli.cluster.connection import UNREACHABLE, Connection
from autostage.cli.terminal.escaping import printable

_STDIN, _STDOUT = b"\0", b"\1"
_QUIET_SECONDS = 120
_KEPT_ERROR_BYTES = 400


class ExecStream:
    """One command's stdin and stdout. If it ends or the connection breaks, they raise as `UNREACHABLE`."""

    def __init__(
        self, connection: Connection, pod_path: str, container: str, command: Sequence[str], forbidden: str
    ) -> None:
        streams = [(name, "true") for name in ("stdin", "stdout", "stderr")]
        query = [("container", container), *streams, *(("command", word) for word in command)]
        self._socket = connection.open_channels(f"{pod_path}/exec", query, forbidden)
        self._socket.settimeout(_QUIET_SECONDS)
        self._output, self._errors = bytearray(), b""

    def write(self, data: bytes) -> None:
        with self._explained():
            self._socket.send_binary(_STDIN + data)

    def read(self, size: int) -> bytearray:
        while len(self._output) < size:
            self._receive()
        taken = self._output[:size]
        del self._output[:size]
        return taken

    def close(self) -> None:
        self._socket.shutdown()  # A polite close would first read all that is under way.

    def _receive(self) -> None:
        with self._explained():
            kind, message = self._socket.recv_data()
            if kind == websocket.ABNF.OPCODE_CLOSE:
                raise ConnectionError("its command ended")
        if message[:1] == _STDOUT:
            self._output += memoryview(message)[1:]
        else:
            self._errors = (self._errors + message[1:])[-_KEPT_ERROR_BYTES:]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (websocket.WebSocketException, OSError) as error:
            cause = printable(" ".join(self._errors.decode(errors="replace").split()) or str(error))
            raise UserError(f"the connection to the pod broke ({cause})", UNREACHABLE) from error
