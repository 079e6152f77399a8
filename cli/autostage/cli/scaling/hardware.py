"""The devices that a study's points get: a saved cluster's, or this machine's."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from autostage.api.encoding.units import format_count
from autostage.api.hardware.link_costs import MEASURED
from autostage.api.hardware.topology import Topology
from autostage.api.manifests.helm_values import read_settings, with_default_template
from autostage.api.manifests.reading import read_nodes
from autostage.api.resources.job import MAX_DEVICES, JobSpec
from autostage.cli.local.links import with_named_links
from autostage.operator.nodes.inventory import topology_for
from autostage.runtime.host.cores import usable_cores


class SavedCluster:
    """The nodes in a file that kubectl printed, as the hardware of a study."""

    def __init__(self, path: Path, values: list[Path], links: str | None = None) -> None:
        self._name, self._settings, self._links = path.name, read_settings(values), links
        self._values = values
        self._nodes, self._pods = read_nodes(path)

    def topology(self, spec: JobSpec) -> Topology:
        spec = with_default_template(spec, self._values)
        topology = topology_for(spec, self._nodes, self._pods, settings=self._settings)
        return with_named_links(topology, self._links)

    def capacity(self, spec: JobSpec) -> int:
        return sum(node.free_devices for node in self.topology(spec).nodes)

    def describe(self, spec: JobSpec) -> str:
        topology = self.topology(spec)
        return f"{self._name} ({_free_devices(topology)}{_probed(topology)})"

    def loader_cores(self, spec: JobSpec) -> float:
        return min(node.cores_per_device for node in self.topology(spec).nodes)

    def is_oversubscribed(self, spec: JobSpec) -> bool:
        return False


@dataclass
class ThisMachine:
    """This machine as the hardware of a study.

    A CPU device has the same number of cores at every point. If each point divided all cores among its
    devices, more devices would add no hardware.
    """

    whole: Topology
    max_devices: int = 1
    """The largest device count in the sweep."""

    @property
    def cores_per_device(self) -> int:
        return max(len(usable_cores()) // self.max_devices, 1)

    def topology(self, spec: JobSpec) -> Topology:
        if spec.devices.type == "gpu":
            return self.whole
        cores = min(self.cores_per_device, len(usable_cores()) / spec.max_devices)
        node = self.whole.nodes[0].model_copy(
            update={"free_devices": self.max_devices, "cores_per_device": cores}
        )
        return self.whole.model_copy(update={"nodes": [node]})

    def capacity(self, spec: JobSpec) -> int:
        return self.whole.nodes[0].free_devices if spec.devices.type == "gpu" else len(usable_cores())

    def describe(self, spec: JobSpec) -> str:
        if spec.devices.type == "gpu":
            return f"this machine ({_free_devices(self.whole)}{_probed(self.whole)})"
        cores = format_count(len(usable_cores()), "core")
        return f"this machine ({cores}, {self.cores_per_device} per device{_probed(self.whole)})"

    def loader_cores(self, spec: JobSpec) -> float:
        return len(usable_cores()) / spec.max_devices

    def is_oversubscribed(self, spec: JobSpec) -> bool:
        return spec.max_devices > len(usable_cores())


Hardware = SavedCluster | ThisMachine


def default_device_counts(spec: JobSpec, capacity: int) -> list[int]:
    """Returns counts that double, from the fewest devices that the job's pins allow to `capacity`."""
    pins, fewest = spec.parallelism, spec.pinned_devices
    if pins.stages and pins.replicas and pins.tensor:
        return [fewest]
    most = max(min(capacity, MAX_DEVICES) // fewest, 1)
    return sorted({fewest * most, *(fewest << power for power in range(most.bit_length()))})


def _probed(topology: Topology) -> str:
    """Says that the links were probed, which a study would not show since it omits the plans' notes."""
    return ", probed links" if any(note.startswith(MEASURED) for note in topology.notes) else ""


def _free_devices(topology: Topology) -> str:
    kinds = Counter[str]()
    for node in topology.nodes:
        kinds[node.product or f"{topology.device_type.upper()} device"] += node.free_devices
    return ", ".join(f"{count} x {kind}" for kind, count in (+kinds).items()) or "no free devices"
