"""The kubelet's endpoints behind `kubectl logs`, and behind exec over a WebSocket."""

import asyncio
import contextlib
import json
import signal
import ssl
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web

from autostage.sandbox.network import LoopbackNetwork
from autostage.sandbox.node.bubblewrap.process import send_signal
from autostage.sandbox.node.pods.container import ContainerWorker

FindContainer = Callable[[str, str, str], ContainerWorker]
"""Takes the names of the namespace, the pod and the container. Raises LookupError."""

_PROTOCOL = "v4.channel.k8s.io"
"""The API server passes this one on as it is. The next, which kubectl speaks, it turns into SPDY."""
_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([channel]) for channel in range(4))
_UNSUPPORTED = (
    f"the sandbox has no attach or port-forward, and exec only over the WebSocket protocol {_PROTOCOL}, "
    "which kubectl does not speak; pod IPs are reachable directly"
)


@contextlib.asynccontextmanager
async def kubelet_server(network: LoopbackNetwork, pki: Path, find: FindContainer) -> AsyncIterator[None]:
    async def serve(request: web.Request) -> web.StreamResponse:
        names = request.match_info
        try:
            container = find(names["namespace"], names["pod"], names["container"])
        except LookupError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        return await (_execute if names["action"] == "exec" else _stream_log)(request, container)

    async def refuse(request: web.Request) -> web.Response:
        raise web.HTTPBadRequest(text=_UNSUPPORTED)

    application = web.Application()
    application.router.add_get("/{action:containerLogs|exec}/{namespace}/{pod}/{container}", serve)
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


def _refusal(request: web.Request, problem: str) -> web.HTTPBadRequest:
    names = request.match_info
    return web.HTTPBadRequest(text=f'container "{names["container"]}" in pod "{names["pod"]}" {problem}')


async def _stream_log(request: web.Request, container: ContainerWorker) -> web.StreamResponse:
    waiting = container.state.get("waiting")
    log = container.previous_log if request.query.get("previous") == "true" and not waiting else container.log
    if log is None:
        raise _refusal(
            request, f"is waiting to start: {waiting['reason']}" if waiting else "has no previous run"
        )
    response = web.StreamResponse()
    await response.prepare(request)
    room = int(request.query.get("limitBytes", 2**62))
    with contextlib.suppress(ConnectionError, FileNotFoundError):
        async for text in log.read(request.query):
            await response.write(text[:room])
            if (room := room - len(text)) <= 0:
                break
    return response


async def _execute(request: web.Request, container: ContainerWorker) -> web.StreamResponse:
    """Runs a command with the container's mounts and variables, until it or the connection ends."""
    socket = web.WebSocketResponse(protocols=[_PROTOCOL], compress=False)
    if socket.can_prepare(request).protocol != _PROTOCOL:
        raise web.HTTPBadRequest(text=_UNSUPPORTED)
    if (process := await container.start_beside(request.query.getall("command"))) is None:
        raise _refusal(request, "runs no process")
    assert process.stdin and process.stdout and process.stderr
    stdin, outputs = process.stdin, {_STDOUT: process.stdout, _STDERR: process.stderr}

    async def pass_on(channel: bytes) -> None:
        while chunk := await outputs[channel].read(2**16):
            with contextlib.suppress(ConnectionError):
                await socket.send_bytes(channel + chunk)

    async def take_input() -> None:
        async for message in socket:
            if isinstance(message.data, bytes) and message.data.startswith(_STDIN):
                stdin.write(message.data[1:])
        send_signal(process, signal.SIGKILL)

    try:
        await socket.prepare(request)
        if request.query.get("input") != "1":
            stdin.close()
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(take_input())
            await asyncio.gather(*map(pass_on, outputs))
            code = await process.wait()
            reading.cancel()
        with contextlib.suppress(ConnectionError):
            await socket.send_bytes(_STATUS + json.dumps(_status(code)).encode())
        await socket.close()
    finally:
        send_signal(process, signal.SIGKILL)
        await process.communicate()
    return socket


def _status(code: int) -> dict[str, object]:
    if code == 0:
        return {"status": "Success"}
    causes = [{"reason": "ExitCode", "message": str(128 - code if code < 0 else code)}]
    return {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
