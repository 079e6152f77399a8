"""The state that a pod's containers share, and how each is set up to run."""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from autostage.sandbox.client import Object, core_path, timestamp
from autostage.sandbox.network import API_ADDRESS
from autostage.sandbox.node.bubblewrap.image import HostImage
from autostage.sandbox.node.bubblewrap.mounts import BindMount, mount_arguments
from autostage.sandbox.node.bubblewrap.process import ContainerLauncher
from autostage.sandbox.node.gpus import GpuDriver
from autostage.sandbox.node.pods.environment import expand, variables
from autostage.sandbox.node.pods.hosts import host_name
from autostage.sandbox.node.pods.sources import PodSources, SetupError
from autostage.sandbox.node.pods.volumes import VolumeManager


@dataclass(frozen=True)
class SharedRuntime:
    """What all pods of the sandbox share: bubblewrap, the image and the DNS."""

    bwrap: Path
    image: HostImage
    api_port: int
    publish_names: Callable[[], None]


@dataclass
class PodContext:
    """One pod's folder, volumes and Events, which its containers share."""

    runtime: SharedRuntime
    sources: PodSources
    folder: Path
    held: bool
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the pod's status may differ from what was last reported."""

    def __post_init__(self) -> None:
        self.volumes = VolumeManager(self.folder / "volumes", self.sources)
        self._warned: set[tuple[str, str]] = set()

    def write_hosts(self, text: str) -> None:
        """Overwrites the file in place and never empties it, because running containers have it mounted."""
        with open(os.open(self.folder / "hosts", os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:  # noqa: PTH123
            file.write(text)
            file.truncate()

    async def warn(self, reason: str, message: str) -> None:
        """Records a warning Event, once for each reason and message."""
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

    async def prepare(self, container: Object, scratch: Path) -> tuple[ContainerLauncher, list[str]]:
        """Returns a container's launcher and command.

        `scratch` holds the part of its root that is on disk.
        """
        pod, port = self.sources.pod, str(self.runtime.api_port)
        api = {"KUBERNETES_SERVICE_HOST": API_ADDRESS, "KUBERNETES_SERVICE_PORT": port}
        declared = await variables(container, self.sources, api)
        read_only_root = container.get("securityContext", {}).get("readOnlyRootFilesystem", False)
        for folder in (scratch / "tmp", self.folder / "shm"):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "termination-log").touch()
        mounts = [
            BindMount(scratch / "tmp", Path("/tmp"), read_only_root),
            BindMount(self.folder / "shm", Path("/dev/shm")),
            BindMount(self.folder / "hosts", Path("/etc/hosts")),
            BindMount(scratch / "termination-log", Path(container["terminationMessagePath"])),
            *(self._mount(entry, declared) for entry in container.get("volumeMounts", [])),
        ]
        arguments = [
            str(self.runtime.bwrap),
            *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *("--unshare-user-try", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
            *("--hostname", host_name(pod)),
            *mount_arguments(
                mounts, self.runtime.image, Path(container.get("workingDir") or "/"), read_only_root
            ),
        ]
        environment = self.runtime.image.environment | {"HOSTNAME": host_name(pod)} | declared
        if driver := GpuDriver.of(self.sources.node):
            environment = driver.add_to(environment, container)
        command = [expand(word, declared) for word in container["command"] + container.get("args", [])]
        return ContainerLauncher(arguments, environment), command

    def _mount(self, entry: Object, declared: dict[str, str]) -> BindMount:
        volume = self.volumes.by_name[entry["name"]]
        sub_path = entry.get("subPath") or expand(entry.get("subPathExpr", ""), declared)
        source = volume.path / sub_path
        if not source.resolve().is_relative_to(volume.path.resolve()):
            raise SetupError(f"subPath {sub_path} leads out of volume {entry['name']}")
        if not source.exists():
            source.mkdir(parents=True)
        return BindMount(source, Path(entry["mountPath"]), volume.read_only or entry.get("readOnly", False))
