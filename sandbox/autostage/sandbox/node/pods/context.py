"""What the containers of one pod share."""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from autostage.sandbox.client import Object, core_path, timestamp
from autostage.sandbox.network import API_ADDRESS
from autostage.sandbox.node.bubblewrap.image import Image
from autostage.sandbox.node.bubblewrap.mounts import Mount, mount_arguments
from autostage.sandbox.node.bubblewrap.process import Enclosure
from autostage.sandbox.node.gpus import GpuDriver
from autostage.sandbox.node.pods.environment import expand, variables
from autostage.sandbox.node.pods.hosts import host_name
from autostage.sandbox.node.pods.sources import Missing, Sources
from autostage.sandbox.node.pods.volumes import Volumes


@dataclass(frozen=True)
class Machine:
    """What all pods share."""

    bwrap: Path
    image: Image
    api_port: int
    publish_names: Callable[[], None]


@dataclass
class PodContext:
    machine: Machine
    sources: Sources
    folder: Path
    held: bool
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the pod's status may differ from what was last reported."""

    def __post_init__(self) -> None:
        self.volumes = Volumes(self.folder / "volumes", self.sources)
        self._warned: set[tuple[str, str]] = set()

    def write_hosts(self, text: str) -> None:
        """In place and never empty, because running containers have this very file mounted."""
        with open(os.open(self.folder / "hosts", os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:  # noqa: PTH123
            file.write(text)
            file.truncate()

    async def warn(self, reason: str, message: str) -> None:
        if (reason, message) in self._warned:
            return
        self._warned.add((reason, message))
        pod = self.sources.pod
        names = {key: pod["metadata"][key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {"name": f"{names['name'][:200].rstrip('-.')}.{uuid.uuid4().hex[:16]}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **names},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "kubelet", "host": pod["spec"]["nodeName"]},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
        }
        await self.sources.client.write("POST", core_path("events", namespace=names["namespace"]), event)

    async def enclose(self, container: Object, scratch: Path) -> tuple[Enclosure, list[str]]:
        """How to run a container, and its command. `scratch` is the part of its root that is on disk."""
        pod, port = self.sources.pod, str(self.machine.api_port)
        api = {"KUBERNETES_SERVICE_HOST": API_ADDRESS, "KUBERNETES_SERVICE_PORT": port}
        declared = await variables(container, self.sources, api)
        read_only_root = container.get("securityContext", {}).get("readOnlyRootFilesystem", False)
        for folder in (scratch / "tmp", self.folder / "shm"):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "termination-log").touch()
        mounts = [
            Mount(scratch / "tmp", Path("/tmp"), read_only_root),
            Mount(self.folder / "shm", Path("/dev/shm")),
            Mount(self.folder / "hosts", Path("/etc/hosts")),
            Mount(scratch / "termination-log", Path(container["terminationMessagePath"])),
            *(self._mount(entry, declared) for entry in container.get("volumeMounts", [])),
        ]
        arguments = [
            str(self.machine.bwrap),
            *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *("--unshare-user-try", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
            *("--hostname", host_name(pod)),
            *mount_arguments(
                mounts, self.machine.image, Path(container.get("workingDir") or "/"), read_only_root
            ),
        ]
        environment = self.machine.image.environment | {"HOSTNAME": host_name(pod)} | declared
        if driver := GpuDriver.of(self.sources.node):
            environment = driver.add_to(environment, container)
        command = [expand(word, declared) for word in container["command"] + container.get("args", [])]
        return Enclosure(arguments, environment), command

    def _mount(self, entry: Object, declared: dict[str, str]) -> Mount:
        volume = self.volumes.by_name[entry["name"]]
        sub_path = entry.get("subPath") or expand(entry.get("subPathExpr", ""), declared)
        source = volume.path / sub_path
        if not source.resolve().is_relative_to(volume.path.resolve()):
            raise Missing(f"subPath {sub_path} leads out of volume {entry['name']}")
        if not source.exists():
            source.mkdir(parents=True)
        return Mount(source, Path(entry["mountPath"]), volume.read_only or entry.get("readOnly", False))
