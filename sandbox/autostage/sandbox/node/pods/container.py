"""Runs one container of a pod, through its restarts."""

import asyncio
import contextlib
import signal
from enum import Enum, auto
from pathlib import Path

from autostage.api.errors import UserError
from autostage.sandbox.client import Object, timestamp
from autostage.sandbox.folders import remove_tree
from autostage.sandbox.node.bubblewrap.process import ContainerLauncher, send_signal
from autostage.sandbox.node.logs import LogFile
from autostage.sandbox.node.modes import is_unpullable
from autostage.sandbox.node.pods.context import PodContext
from autostage.sandbox.node.pods.probes import Prober
from autostage.sandbox.node.pods.sources import SetupError

RETRY_SECONDS = 1
_MAX_BACK_OFF_SECONDS = 30
_START_ERROR = 128


class ContainerRole(Enum):
    """Whether a container is an init container, a sidecar or a main one."""

    INIT = auto()
    SIDECAR = auto()
    MAIN = auto()


class ContainerWorker:
    """Starts, probes and restarts one container, and keeps its status."""

    def __init__(self, spec: Object, role: ContainerRole, context: PodContext) -> None:
        self.spec = spec
        self.role = role
        self._context = context
        self._process: asyncio.subprocess.Process | None = None
        self._launcher: ContainerLauncher | None = None
        self._beside: list[asyncio.subprocess.Process] = []
        self._stopping = asyncio.Event()
        self._last_state: Object = {}
        self._restarts = 0
        initializing = "initContainers" in context.sources.pod["spec"]
        self.state: Object = {
            "waiting": {"reason": "PodInitializing" if initializing else "ContainerCreating"}
        }
        self.ready = False
        self.started = asyncio.Event()
        """Set while it runs, once its startup probe has passed."""
        self.log: LogFile | None = None
        self.previous_log: LogFile | None = None

    @property
    def succeeded(self) -> bool:
        return self.state.get("terminated", {}).get("exitCode") == 0

    def status(self) -> Object:
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "imageID": "",
            "state": self.state,
            "lastState": self._last_state,
            "ready": self.succeeded if self.role is ContainerRole.INIT else self.ready,
            "started": self.started.is_set(),
            "restartCount": self._restarts,
        }

    async def run(self) -> None:
        """Returns when the container will not run again."""
        while not self._stopping.is_set():
            try:
                await self._run_once()
            except (SetupError, OSError, UserError) as error:
                await self._wait("CreateContainerConfigError", str(error), RETRY_SECONDS)
                continue
            if self._stopping.is_set() or not self._restartable():
                break
            if "terminated" in self.state:
                self._last_state = self.state
                seconds = min(2**self._restarts, _MAX_BACK_OFF_SECONDS)
                await self._wait(
                    "CrashLoopBackOff", f"back-off restarting failed container {self.spec['name']}", seconds
                )
        if "waiting" in self.state and self._last_state:
            self._enter(self._last_state)

    def signal(self, number: signal.Signals) -> None:
        """Signals the command, and keeps the container from being restarted."""
        self._stopping.set()
        if self._process:
            send_signal(self._process, number)

    async def start_beside(self, command: list[str]) -> asyncio.subprocess.Process | None:
        """Starts another command, which ends with the container. Returns None unless that runs."""
        if self._launcher is None:
            return None
        self._beside.append(await self._launcher.start(command, asyncio.subprocess.PIPE, interactive=True))
        return self._beside[-1]

    def _restartable(self) -> bool:
        policy = self.spec.get("restartPolicy") or self._context.sources.pod["spec"]["restartPolicy"]
        if self.succeeded:
            return policy == "Always" and self.role is not ContainerRole.INIT
        return policy != "Never"

    def _enter(self, state: Object) -> None:
        self.state = state
        self._context.changed.set()

    def _set_ready(self, ready: bool) -> None:
        self.ready = ready
        self._context.changed.set()

    async def _wait(self, reason: str, message: str, seconds: float) -> None:
        self._enter({"waiting": {"reason": reason, "message": message}})
        await self._context.warn("BackOff" if reason.endswith("BackOff") else "Failed", message)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)

    async def _pull(self) -> None:
        image = self.spec["image"]
        if is_unpullable(image):
            await self._wait("ErrImagePull", f'Failed to pull image "{image}": no such host', RETRY_SECONDS)
            await self._wait("ImagePullBackOff", f'Back-off pulling image "{image}"', 0)
            await self._stopping.wait()

    async def _run_once(self) -> None:
        await self._pull()
        scratch = self._context.folder / "containers" / self.spec["name"]
        remove_tree(scratch)
        idle = self._context.held or "command" not in self.spec
        launch = None if idle else await self._context.prepare(self.spec, scratch)
        if self._stopping.is_set():
            return
        self._restarts += self.log is not None
        log = LogFile(self._context.folder / f"{self.spec['name']}.{self._restarts % 2}.log")
        self.previous_log, self.log = self.log, log
        started_at = timestamp()
        self._enter({"running": {"startedAt": started_at}})
        try:
            outcome = await (self._execute(*launch, log, scratch) if launch else self._idle(log))
        finally:
            log.closed = True
            self.started.clear()
            self.ready = False
        self._enter({"terminated": {**outcome, "startedAt": started_at, "finishedAt": timestamp()}})

    async def _idle(self, log: LogFile) -> Object:
        if self._context.held:
            log.append(
                [b"sandbox: nothing runs, because this pod asks for devices or is annotated to be held"]
            )
        else:
            log.append(
                [b"sandbox: nothing runs, because images are ignored and this container has no command"]
            )
        if self.role is ContainerRole.INIT:
            return {"exitCode": 0, "reason": "Completed"}
        self.started.set()
        self._set_ready(True)
        await self._stopping.wait()
        return {"exitCode": 128 + signal.SIGTERM, "reason": "Error"}

    async def _execute(
        self, launcher: ContainerLauncher, command: list[str], log: LogFile, scratch: Path
    ) -> Object:
        try:
            process = self._process = await launcher.start(command, asyncio.subprocess.PIPE)
        except (OSError, ValueError) as error:
            return {"exitCode": _START_ERROR, "reason": "StartError", "message": str(error)}
        assert process.stdout
        self._launcher = launcher
        probing = asyncio.create_task(self._probe(Prober(self.spec, self._context.sources.pod_ip, launcher)))
        try:
            if not self._stopping.is_set():
                await log.record(process.stdout)
                await process.wait()
        finally:
            probing.cancel()
            self._launcher = None
            while self._beside:
                send_signal(self._beside.pop(), signal.SIGKILL)
            send_signal(process, signal.SIGKILL)
            await process.communicate()
        code = await process.wait()
        code = 128 - code if code < 0 else code
        message = (scratch / "termination-log").read_bytes()[-4096:]
        if code == 1 and (last := log.tail(2)).startswith(b"bwrap: ") and last.count(b"\n") == 1:
            return {
                "exitCode": _START_ERROR,
                "reason": "StartError",
                "message": last.decode(errors="replace"),
            }
        if code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = log.tail(80)[-2048:]
        return {
            "exitCode": code,
            "reason": "Error" if code else "Completed",
            "message": message.decode(errors="replace"),
        }

    async def _probe(self, prober: Prober) -> None:
        startup = self.spec.get("startupProbe")
        if startup and (cause := await anext(prober.results(startup, eager=True))):
            await self._kill_unhealthy(f"Startup probe failed: {cause}")
            return
        self.started.set()
        await asyncio.gather(self._probe_readiness(prober), self._probe_liveness(prober))

    async def _probe_readiness(self, prober: Prober) -> None:
        probe = self.spec.get("readinessProbe")
        self._set_ready(not probe)
        if probe:
            async for cause in prober.results(probe, eager=True):
                self._set_ready(not cause)
                if cause:
                    await self._context.warn("Unhealthy", f"Readiness probe failed: {cause}")

    async def _probe_liveness(self, prober: Prober) -> None:
        if probe := self.spec.get("livenessProbe"):
            async for cause in prober.results(probe):
                if cause:
                    await self._kill_unhealthy(f"Liveness probe failed: {cause}")

    async def _kill_unhealthy(self, message: str) -> None:
        assert self._process
        await self._context.warn("Unhealthy", message)
        send_signal(self._process, signal.SIGTERM)
        await asyncio.sleep(self._context.sources.pod["spec"]["terminationGracePeriodSeconds"])
        send_signal(self._process, signal.SIGKILL)
