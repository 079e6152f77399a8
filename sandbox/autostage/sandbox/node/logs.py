"""Stores containers' logs, and serves the endpoint behind `kubectl logs`."""

import asyncio
import contextlib
import datetime
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path

from aiohttp import web

from autostage.sandbox.client import timestamp
from autostage.sandbox.network import LoopbackNetwork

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


FindLog = Callable[[str, str, str, bool], LogFile]
"""Takes the namespace, pod, container and whether the previous run is meant. Raises LookupError."""


@contextlib.asynccontextmanager
async def log_server(network: LoopbackNetwork, pki: Path, find: FindLog) -> AsyncIterator[None]:
    async def serve(request: web.Request) -> web.StreamResponse:
        names = request.match_info
        try:
            log = find(
                names["namespace"], names["pod"], names["container"], request.query.get("previous") == "true"
            )
        except LookupError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        response = web.StreamResponse()
        await response.prepare(request)
        room = int(request.query.get("limitBytes", 2**62))
        with contextlib.suppress(ConnectionError, FileNotFoundError):
            async for text in log.read(request.query):
                await response.write(text[:room])
                if (room := room - len(text)) <= 0:
                    break
        return response

    async def refuse(request: web.Request) -> web.Response:
        raise web.HTTPBadRequest(
            text="the sandbox has no exec, attach or port-forward; pod IPs are reachable directly"
        )

    application = web.Application()
    application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", serve)
    application.router.add_route("*", "/{rest:.*}", refuse)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "backend-ca.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(pki / "backend.crt", pki / "backend.key")
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, network.listener, ssl_context=context).start()
        yield
    finally:
        await runner.cleanup()
