"""The one process that owns a sandbox. All the others are its children, and die with it.

It prints one line of JSON when the cluster is ready or has failed. It stops when its standard input
closes, unless `DETACH` came first, so a starter that is killed leaves nothing behind.
"""

import asyncio
import fcntl
import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import TextIO

from autostage.api.errors import UserError
from autostage.sandbox.binaries import Binaries
from autostage.sandbox.client import SandboxClient, core_path
from autostage.sandbox.control_plane import ControlPlane, write_credentials
from autostage.sandbox.layout import NODES, Sandbox
from autostage.sandbox.lifecycle import DETACH, remove_state
from autostage.sandbox.network import LoopbackNetwork
from autostage.sandbox.node.kubelet import SandboxKubelet
from autostage.sandbox.provisioner import FolderProvisioner

logger = logging.getLogger(__name__)


async def _serve(sandbox: Sandbox, binaries: Binaries) -> None:
    network = LoopbackNetwork.claim()
    write_credentials(sandbox, network)
    plane = ControlPlane(sandbox, binaries, network)
    client = SandboxClient(network.api_url, sandbox.state / "pki")
    async with client.session, asyncio.TaskGroup() as tasks:
        tasks.create_task(plane.run("etcd"))
        tasks.create_task(plane.run("kube-apiserver"))
        await client.ready()
        tasks.create_task(plane.run("kube-controller-manager"))
        tasks.create_task(plane.run("kube-scheduler"))
        for name in NODES:
            await client.request("POST", core_path("nodes"), {"metadata": {"name": name}})
        tasks.create_task(SandboxKubelet(client, sandbox, network, binaries["bwrap"]).run())
        tasks.create_task(FolderProvisioner(client, sandbox.volumes).run())
        while not await _accepts_pods(client):
            await asyncio.sleep(0.2)
        plane.started = True
        print(json.dumps({"error": None}), flush=True)


async def _accepts_pods(client: SandboxClient) -> bool:
    nodes = await client.request("GET", core_path("nodes"))
    accounts = await client.request("GET", core_path("serviceaccounts", namespace="default"))
    return bool(accounts["items"]) and not any(node["spec"].get("taints") for node in nodes["items"])


async def _supervise(sandbox: Sandbox, binaries: Binaries, pid_file: TextIO) -> None:
    loop = asyncio.get_running_loop()
    serving = asyncio.create_task(_serve(sandbox, binaries))

    def stop() -> None:
        if not serving.cancelling():
            serving.cancel()

    def read_starter() -> None:
        loop.remove_reader(sys.stdin)
        if os.read(sys.stdin.fileno(), len(DETACH)) != DETACH:
            stop()

    loop.add_reader(sys.stdin, read_starter)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop)
    while not serving.done():
        await asyncio.wait([serving], timeout=2)
        # With its folder deleted, `down` could never find this process again.
        if os.fstat(pid_file.fileno()).st_nlink == 0:
            stop()
    if not serving.cancelled() and (error := serving.exception()):
        logger.error("the sandbox failed", exc_info=error)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        print(json.dumps({"error": str(error) if isinstance(error, UserError) else repr(error)}), flush=True)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    sandbox = Sandbox(Path(sys.argv[1]))
    binaries = {name: Path(path) for name, path in json.loads(sys.argv[2]).items()}
    with sandbox.pid_file.open("w") as pid_file:
        print(os.getpid(), file=pid_file, flush=True)
        fcntl.flock(pid_file, fcntl.LOCK_EX)
        try:
            asyncio.run(_supervise(sandbox, binaries, pid_file))
        finally:
            # Once the folder has been deleted, whatever is at its path belongs to another sandbox.
            if os.fstat(pid_file.fileno()).st_nlink:
                remove_state(sandbox)


if __name__ == "__main__":
    main()
