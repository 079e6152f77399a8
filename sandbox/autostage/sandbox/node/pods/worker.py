"""Runs one pod, from mounting its volumes to the end of its deletion."""

import asyncio
import math
import signal
from typing import NoReturn

from autostage.sandbox.client import Object, core_path, timestamp
from autostage.sandbox.node.pods.container import RETRY_SECONDS, ContainerRole, ContainerWorker
from autostage.sandbox.node.pods.context import PodContext
from autostage.sandbox.node.pods.sources import SetupError

FINISHED = ("Succeeded", "Failed")
_FORCED_GRACE_SECONDS = 2
_VOLUME_SYNC_SECONDS = 30


class PodWorker:
    """Starts and stops one pod's containers in order, and reports the pod's status."""

    def __init__(self, context: PodContext) -> None:
        self.context = context
        spec = self.object["spec"]
        self._init = [
            ContainerWorker(
                c,
                ContainerRole.SIDECAR if c.get("restartPolicy") == "Always" else ContainerRole.INIT,
                context,
            )
            for c in spec.get("initContainers", [])
        ]
        self._main = [ContainerWorker(c, ContainerRole.MAIN, context) for c in spec["containers"]]
        self.containers = self._init + self._main
        self._runs: dict[ContainerWorker, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()
        self._deleted = asyncio.Event()
        self._kill_at = math.inf
        self._failure: Object = {}
        self._initialized = not self._init
        self._transitions: dict[str, tuple[bool, str]] = {}
        self._reported: Object = {}
        self._start_time = self.object["status"].get("startTime") or timestamp()
        self.finished = False

    @property
    def object(self) -> Object:
        return self.context.sources.pod

    @property
    def ready(self) -> bool:
        return all(c.ready for c in self.containers if c.role is not ContainerRole.INIT)

    def update(self, pod: Object, gone: bool = False) -> None:
        self.context.sources.pod = pod
        if gone or "deletionTimestamp" in pod["metadata"]:
            self._deleted.set()
            self._stop(
                _FORCED_GRACE_SECONDS if gone else pod["metadata"].get("deletionGracePeriodSeconds", 0)
            )
        elif pod["status"].get("phase") in FINISHED:
            self._stop(pod["spec"]["terminationGracePeriodSeconds"])

    def _stop(self, grace_seconds: float) -> None:
        self._kill_at = min(self._kill_at, asyncio.get_running_loop().time() + grace_seconds)
        self._stopping.set()

    async def run(self) -> None:
        """Cancelling this kills the containers and reports nothing, as when a node dies."""
        self.finished |= self.object["status"].get("phase") in FINISHED
        if not self.finished:
            async with asyncio.TaskGroup() as tasks:
                reporting = tasks.create_task(self._report_changes())
                starting = tasks.create_task(self._start(tasks))
                await self._await_end()
                starting.cancel()
                await self._terminate()
                reporting.cancel()
            self.finished = True
            await self._report()
        await self._deleted.wait()
        metadata = self.object["metadata"]
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
        await self.context.sources.client.write("DELETE", self._path(), options)

    async def abandon(self, reason: str, message: str) -> None:
        """Fails a pod whose containers are gone without an exit code."""
        lost = {
            "exitCode": 128 + signal.SIGKILL,
            "reason": "ContainerStatusUnknown",
            "finishedAt": timestamp(),
        }
        for container in self.containers:
            container.state, container.ready = {"terminated": lost}, False
        self._failure = {"reason": reason, "message": message}
        self.finished = True
        await self._report()

    def _path(self) -> str:
        return core_path("pods", self.object["metadata"]["name"], self.object["metadata"]["namespace"])

    async def _await_end(self) -> None:
        spec = self.object["spec"]
        try:
            await asyncio.wait_for(self._stopping.wait(), spec.get("activeDeadlineSeconds"))
        except TimeoutError:
            message = "Pod was active on the node longer than the specified deadline"
            self._failure = {"reason": "DeadlineExceeded", "message": message}
            self._stop(spec["terminationGracePeriodSeconds"])

    async def _start(self, tasks: asyncio.TaskGroup) -> None:
        self.context.folder.mkdir(parents=True, exist_ok=True)
        while not self.context.held and not await self._sync_volumes():
            await asyncio.sleep(RETRY_SECONDS)
        self.context.runtime.publish_names()
        async with asyncio.TaskGroup() as upkeep:
            if not self.context.held:
                upkeep.create_task(self._keep_volumes_current())
            await self._run_containers(tasks)
            self._stop(self.object["spec"]["terminationGracePeriodSeconds"])

    async def _run_containers(self, tasks: asyncio.TaskGroup) -> None:
        for container in self._init:
            run = self._runs[container] = tasks.create_task(container.run())
            if container.role is ContainerRole.SIDECAR:
                await container.started.wait()
            else:
                await asyncio.wait([run])
                if not container.succeeded:
                    return
        self._initialized = True
        self._runs |= {container: tasks.create_task(container.run()) for container in self._main}
        await asyncio.wait([self._runs[container] for container in self._main])

    async def _sync_volumes(self) -> bool:
        try:
            await self.context.volumes.sync()
        except SetupError as error:
            await self.context.warn("FailedMount", str(error))
            return False
        return True

    async def _keep_volumes_current(self) -> NoReturn:
        while True:
            await asyncio.sleep(_VOLUME_SYNC_SECONDS)
            await self._sync_volumes()

    async def _terminate(self) -> None:
        """Stops the containers. Sidecars stop last, in reverse order."""
        sidecars = [[c] for c in reversed(self._runs) if c.role is ContainerRole.SIDECAR]
        for group in [[c for c in self._runs if c.role is not ContainerRole.SIDECAR], *sidecars]:
            for container in group:
                container.signal(signal.SIGTERM)
            # Polled, because a second deletion can shorten the grace period.
            while pending := [c for c in group if not self._runs[c].done()]:
                await asyncio.wait([self._runs[c] for c in pending], timeout=0.2)
                if asyncio.get_running_loop().time() >= self._kill_at:
                    for container in pending:
                        container.signal(signal.SIGKILL)

    async def _report_changes(self) -> NoReturn:
        while True:
            # Changes come in bursts, and each write wakes every watcher in the cluster.
            await asyncio.sleep(0.02)
            self.context.changed.clear()
            await self._report()
            await self.context.changed.wait()

    async def _report(self) -> None:
        status = self._status()
        # Whoever marks a pod as finished, such as a test that injects a fault, is not overruled.
        if status != self._reported and self.object["status"].get("phase") not in FINISHED:
            if not self.context.held:
                self.context.runtime.publish_names()
            patch = {"metadata": {"uid": self.object["metadata"]["uid"]}, "status": status}
            await self.context.sources.client.write("PATCH", f"{self._path()}/status", patch)
            self._reported = status

    def _phase(self) -> str:
        if self.finished:
            return "Succeeded" if all(c.succeeded for c in self._main) and not self._failure else "Failed"
        return "Running" if all(container.log for container in self._main) else "Pending"

    def _status(self) -> Object:
        conditions = {
            "PodReadyToStartContainers": not self.finished,
            "Initialized": self._initialized,
            "ContainersReady": self.ready,
            "Ready": self.ready,
        }
        for kind, holds in conditions.items():
            if kind not in self._transitions or self._transitions[kind][0] != holds:
                self._transitions[kind] = holds, timestamp()
        sources = self.context.sources
        return {
            "phase": self._phase(),
            **self._failure,
            "conditions": [
                {"type": kind, "status": str(holds), "lastTransitionTime": since}
                for kind, (holds, since) in self._transitions.items()
            ],
            "startTime": self._start_time,
            "hostIP": sources.host_ip,
            "hostIPs": [{"ip": sources.host_ip}],
            "podIP": sources.pod_ip,
            "podIPs": [{"ip": sources.pod_ip}],
            "initContainerStatuses": [container.status() for container in self._init],
            "containerStatuses": [container.status() for container in self._main],
        }
