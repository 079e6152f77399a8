"""Startup, readiness and liveness probes."""

import asyncio
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from autostage.sandbox.client import Object
from autostage.sandbox.node.bubblewrap.process import ContainerLauncher, send_signal

_EAGER_SECONDS = 0.25


@dataclass(frozen=True)
class Prober:
    """Runs one container's probes."""

    container: Object
    ip: str
    launcher: ContainerLauncher

    async def results(self, probe: Object, eager: bool = False) -> AsyncIterator[str | None]:
        """Yields None whenever the success threshold is met, and the cause whenever the failure one is.

        An eager probe is repeated quickly until it first passes, so that nobody waits out a period.
        """
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        passes = failures = 0
        while True:
            due = asyncio.get_running_loop().time() + probe["periodSeconds"]
            while (cause := await self._check(probe)) and eager and asyncio.get_running_loop().time() < due:
                await asyncio.sleep(_EAGER_SECONDS)
            passes, failures = (0, failures + 1) if cause else (passes + 1, 0)
            eager = eager and bool(cause)
            if passes >= probe["successThreshold"] or failures >= probe["failureThreshold"]:
                yield cause
            await asyncio.sleep(due - asyncio.get_running_loop().time())

    async def _check(self, probe: Object) -> str | None:
        try:
            async with asyncio.timeout(probe["timeoutSeconds"]):
                if "exec" in probe:
                    return await self._run(probe["exec"]["command"])
                if "httpGet" in probe:
                    return await self._get(probe["httpGet"])
                _, writer = await asyncio.open_connection(
                    self.ip, self._port(probe.get("tcpSocket") or probe["grpc"])
                )
                writer.close()
                return None
        except (OSError, aiohttp.ClientError, LookupError) as error:
            return str(error) or "it timed out"

    async def _run(self, command: list[str]) -> str | None:
        process = await self.launcher.start(command, asyncio.subprocess.DEVNULL)
        try:
            code = await process.wait()
        finally:
            send_signal(process, signal.SIGKILL)
        return f"the command exited with status {code}" if code else None

    async def _get(self, action: Object) -> str | None:
        url = f"{action['scheme'].lower()}://{self.ip}:{self._port(action)}/{action['path'].lstrip('/')}"
        headers = [(header["name"], header["value"]) for header in action.get("httpHeaders", [])]
        # A kubelet does not verify a pod's certificate either.
        async with (
            aiohttp.ClientSession() as session,
            session.get(url, headers=headers, ssl=False, allow_redirects=False) as reply,
        ):
            return None if reply.ok else f"HTTP probe failed with statuscode: {reply.status}"

    def _port(self, action: Object) -> int:
        if isinstance(action["port"], int):
            return action["port"]
        for port in self.container.get("ports", []):
            if port.get("name") == action["port"]:
                return port["containerPort"]
        raise LookupError(f"the container has no port named {action['port']}")
