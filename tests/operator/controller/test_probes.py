"""/healthz, with a real admission loop."""

import asyncio
import socket

import aiohttp

from autostage.operator.__main__ import running
from autostage.operator.admission import loop
from autostage.operator.controller import server
from autostage.operator.controller.work_queue import WorkQueue
from autostage.operator.core.settings import Settings
from autostage.operator.kube.cache import Cache


def test_liveness_fails_only_while_admission_runs_and_no_pass_ends(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        settings = Settings(runtime_image="runtime", port=free.getsockname()[1])
    monkeypatch.setattr(server, "STANDSTILL_SECONDS", 0.3)
    monkeypatch.setattr(loop, "_PERIOD_SECONDS", 0.02)

    async def scenario():
        probe, cache = server.AdmissionProbe(), Cache()
        admission = loop.Admission(None, cache, [], lambda key: None, settings)

        async def health():
            return (await session.get(f"http://127.0.0.1:{settings.port}/healthz")).status

        async def until(status):
            while await health() != status:
                await asyncio.sleep(0.02)

        serving = server.serving(settings, cache, WorkQueue(), lambda: True, probe.is_healthy)
        async with serving, aiohttp.ClientSession() as session, asyncio.timeout(30):
            await asyncio.sleep(0.4)  # as a standby, or a leader that still reads the cluster
            assert await health() == 200
            with monkeypatch.context() as broken:
                broken.setattr(admission, "run_cycle", lambda: 1 / 0)
                async with running(probe.run(admission)):
                    await until(503)
                    broken.undo()
                    await until(200)

    asyncio.run(scenario())
