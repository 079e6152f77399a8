"""Starts and signals commands under bubblewrap."""

import asyncio
import contextlib
import signal
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ContainerLauncher:
    """Starts commands in a container: bubblewrap's command line, and the environment inside it."""

    arguments: list[str]
    environment: dict[str, str]

    async def start(
        self, command: list[str], output: int, interactive: bool = False
    ) -> asyncio.subprocess.Process:
        """An interactive command has pipes for stdin and stderr. Otherwise its stderr joins its `output`."""
        return await asyncio.create_subprocess_exec(
            *self.arguments,
            "--",
            *command,
            env=self.environment,
            stdin=asyncio.subprocess.PIPE if interactive else asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=asyncio.subprocess.PIPE if interactive else asyncio.subprocess.STDOUT,
        )


def send_signal(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    """Signals the command itself, since bubblewrap forwards no signal. Its children end when it does."""
    if process.returncode is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        reapers = psutil.Process(process.pid).children()
        commands = [child for reaper in reapers for child in reaper.children()]
        if commands:
            # Orphans are the reaper's children too, but younger.
            min(commands, key=lambda child: (child.create_time(), child.pid)).send_signal(number)
            return
        for reaper in reapers:
            reaper.kill()
        process.kill()
