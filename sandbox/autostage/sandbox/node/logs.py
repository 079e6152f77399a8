"""Stores containers' logs, and reads them as `kubectl logs` asks."""

import asyncio
import datetime
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path

from autostage.sandbox.client import timestamp

_MAX_LINE_BYTES = 2**16


class LogFile:
    """The output of one run of a container. Each line starts with its time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.closed = False
        path.write_bytes(b"")

    def append(self, lines: Iterable[bytes]) -> None:
        prefix = timestamp("microseconds").encode()
        with self.path.open("ab") as file:
            file.writelines(b"%s %s\n" % (prefix, line) for line in lines)

    async def record(self, output: asyncio.StreamReader) -> None:
        partial = b""
        while chunk := await output.read(_MAX_LINE_BYTES):
            *lines, partial = (partial + chunk).split(b"\n")
            if len(partial) > _MAX_LINE_BYTES:
                lines, partial = [*lines, partial], b""
            self.append(lines)
        self.append([partial] if partial else [])

    def tail(self, lines: int) -> bytes:
        with self.path.open("rb") as file:
            return b"".join(line.partition(b" ")[2] for line in deque(file, lines))

    async def read(self, query: Mapping[str, str]) -> AsyncIterator[bytes]:
        since = datetime.datetime.fromisoformat(query.get("sinceTime", "1970-01-01T00:00:00Z")).timestamp()
        if "sinceSeconds" in query:
            since = datetime.datetime.now().timestamp() - int(query["sinceSeconds"])

        def shown(line: bytes) -> bytes:
            time, _, text = line.partition(b" ")
            if since and datetime.datetime.fromisoformat(time.decode()).timestamp() < since:
                return b""
            return line if query.get("timestamps") == "true" else text

        with self.path.open("rb") as file:
            last = self.closed
            yield b"".join(map(shown, deque(file, int(query["tailLines"]) if "tailLines" in query else None)))
            while query.get("follow") == "true" and not last:
                await asyncio.sleep(0.1)
                last = self.closed
                yield b"".join(map(shown, file))
