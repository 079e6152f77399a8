"""The output folder in the cluster, read in checksummed blocks over a connection that may break."""

import hashlib
import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from autostage.api.errors import UserError
from autostage.cli.cluster.connection import SERVER_ERROR, UNREACHABLE
from autostage.cli.fetching.in_pod import LENGTHS
from autostage.cli.terminal.escaping import printable

BLOCK_BYTES = 2**24
_BLOCKS_AHEAD = 2
"""Requested early, so that the pod reads while the network and the local disk work."""
_LONGEST_HEADER_BYTES = 2**28
_PAUSES_SECONDS = (0, 1, 2, 5, 10, 20, 30)

_Request = dict[str, Any]


class Stream(Protocol):
    """The stdin and stdout of `in_pod`."""

    def write(self, data: bytes) -> None: ...
    def read(self, size: int) -> bytes | bytearray: ...
    def close(self) -> None: ...


class RemoteFile(NamedTuple):
    """A file as it was listed. Of one that has grown since, only this much is read."""

    path: str
    size: int
    mtime_ns: int
    inode: int


class FileChanged(Exception):
    """The job has replaced or removed a file since it was listed."""


class RemoteFolder:
    """Asks `in_pod` for listings and blocks. No request depends on another, so each can be sent again."""

    def __init__(self, connect: Callable[[], Stream], say: Callable[[str], None]) -> None:
        self._connect, self._say = connect, say
        self._stream: Stream | None = None
        self._unanswered: deque[_Request] = deque()

    def listing(self, names: Sequence[str]) -> tuple[list[RemoteFile], list[str]]:
        """Returns the files at or under those paths, and the names of links and other special files."""
        header, _ = self._ask([{"names": list(names)}])
        return sorted(RemoteFile(*file) for file in header["files"]), sorted(header["others"])

    def block(self, file: RemoteFile, offset: int) -> bytes | bytearray:
        return self._ask_for_block(file, offset, with_data=True)[1]

    def digest(self, file: RemoteFile, offset: int) -> str:
        return self._ask_for_block(file, offset, with_data=False)[0]["sha256"]

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None
        self._unanswered.clear()

    def _ask_for_block(self, file: RemoteFile, offset: int, with_data: bool) -> tuple[Any, bytes | bytearray]:
        requests = [
            {"file": file, "offset": start, "length": min(BLOCK_BYTES, file.size - start), "data": with_data}
            for start in range(offset, file.size, BLOCK_BYTES)[: 1 + _BLOCKS_AHEAD]
        ]
        header, data = self._ask(requests)
        if "changed" in header:
            raise FileChanged(file.path)
        return header, data

    def _ask(self, requests: list[_Request]) -> tuple[Any, bytes | bytearray]:
        """Returns the answer to the first request. The others are those that are likely to follow."""
        pauses = iter(_PAUSES_SECONDS)
        while True:
            try:
                header, data = self._exchange(requests)
                break
            except UserError as error:
                if error.reason not in (UNREACHABLE, SERVER_ERROR):
                    raise
                self.close()
                if (pause := next(pauses, None)) is None:
                    raise UserError(f"{error}; run the command again to go on", "FetchFailed") from error
                self._say(f"Trying again, since {error}.")
                time.sleep(pause)
        if "error" in header:
            raise UserError(
                f"{printable(header['error'])}; pass --user with the UID that owns the files", "FetchFailed"
            )
        return header, data

    def _exchange(self, requests: list[_Request]) -> tuple[Any, bytes | bytearray]:
        stream = self._stream = self._stream or self._connect()
        while self._unanswered and self._unanswered[0] != requests[0]:
            self._receive(stream)
        for request in requests[len(self._unanswered) :]:
            stream.write(json.dumps(request).encode() + b"\n")
            self._unanswered.append(request)
        return self._receive(stream)

    def _receive(self, stream: Stream) -> tuple[Any, bytes | bytearray]:
        request, damaged = self._unanswered.popleft(), UserError("an answer arrived damaged", UNREACHABLE)
        header_bytes, data_bytes = LENGTHS.unpack(stream.read(LENGTHS.size))
        if header_bytes > _LONGEST_HEADER_BYTES or data_bytes > BLOCK_BYTES:
            raise damaged
        try:
            header = json.loads(stream.read(header_bytes))
        except ValueError:
            raise damaged from None
        data = stream.read(data_bytes)
        has_data = request.get("data") and not header.keys() & {"changed", "error"}
        if has_data and (len(data), hashlib.sha256(data).hexdigest()) != (
            request["length"],
            header.get("sha256"),
        ):
            raise damaged
        return header, data
