"""Turns nodes and pods into the `Topology` that one job could have. `autostage plan` uses it too."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.topology import Network, Node, Topology
from autostage.api.resources.job import MAX_DEVICES, TRAINER_CONTAINER, JobSpec
from autostage.operator.core.objects import Object, dig, name_of
from autostage.operator.core.requests import (
    GPU,
    UNIT,
    Resources,
    device_requests,
    free_on,
    gpu_resource,
    lacking,
    pod_requests,
    total,
    usage_by_node,
)
from autostage.operator.nodes.claims import Claim
from autostage.operator.nodes.eligibility import exclusion
from autostage.operator.nodes.hardware.drivers import build_problem, unfit_cause
from autostage.operator.nodes.hardware.gpus import GpuFacts, gpus_of, is_divided, labelled_capability
from autostage.operator.nodes.hardware.links import with_stored_links
from autostage.operator.nodes.hardware.location import ZONE_LABEL, switches_of
from autostage.operator.nodes.network_profiles import profile_requests, profiles_for
from autostage.operator.nodes.slots import with_free_slots


def topology_for(
    spec: JobSpec,
    nodes: Collection[Object],
    pods: Collection[Object],
    claims: Sequence[Claim] = (),
    usage: Mapping[str, Resources] | None = None,
    settings: ClusterSettings | None = None,
    slots: bool = True,
    build: CudaBuild | None = None,
) -> Topology:
    """Returns the nodes that the job may use, with their free devices, and why others are left out.

    A caller with many jobs passes `usage`, the result of `usage_by_node(pods)`, to compute it only once.
    """
    usage = usage_by_node(pods) if usage is None else usage
    settings = settings or ClusterSettings()
    attached = [claim.attached_nodes(pods) for claim in claims]
    demand = _Demand(spec, settings, single_pod=any(claim.single_pod for claim in claims))
    usable: list[Node] = []
    capacity: dict[str, int] = {}
    excluded: Counter[str] = Counter()
    unfit = defaultdict[str, list[str]](list)
    for node in sorted(nodes, key=name_of):
        free = free_on(node, usage)
        capacity[name_of(node)] = gpus = free_on(node, {}).get(demand.resource, 0) // UNIT
        causes = [
            "without GPUs" if spec.devices.type == "gpu" and not gpus else None,
            exclusion(spec, node),
            *(claim.exclusion(node, holders) for claim, holders in zip(claims, attached, strict=True)),
            *(f"short of free {name}" for name in lacking(demand.beside_gpus, free)),
        ]
        if cause := next(filter(None, causes), None):
            excluded[cause] += 1
        elif build and (problem := build_problem(build, node)):
            unfit[problem].append(name_of(node))
        else:
            usable.append(demand.offer(node, free))
    excluded.update({unfit_cause(names, problem): len(names) for problem, names in unfit.items()})
    topology = Topology(
        device_type=spec.devices.type,
        nodes=_one_share_each(usable, spec, capacity),
        single_node=any(claim.single_node for claim in claims),
        excluded=dict(excluded),
        fabric=settings.fabric_for_planner(),
        catalogue=settings.catalogue_for_planner(),
    )
    topology = with_stored_links(topology, nodes)
    return with_free_slots(topology, spec, nodes, pods, usage, settings) if slots else topology


def _one_share_each(nodes: list[Node], spec: JobSpec, capacity: Mapping[str, int]) -> list[Node]:
    """Offers only one MIG slice or GPU share of each node, since NCCL refuses two ranks on one GPU.

    A job that could never start this way is offered all of them, and its plan's note gives the risk.
    """
    most = sum(1 if is_divided(node) else capacity[node.name] for node in nodes)
    if most < max(spec.devices.min, spec.pinned_devices):
        return nodes
    return [
        node.model_copy(update={"free_devices": min(node.free_devices, 1)}) if is_divided(node) else node
        for node in nodes
    ]


class _Demand:
    """What a job's pods ask of any node."""

    def __init__(self, spec: JobSpec, settings: ClusterSettings, single_pod: bool) -> None:
        self.spec, self.resource = spec, gpu_resource(spec)
        template = spec.template.get("spec") or {}
        others = [c for c in template.get("containers") or [] if c["name"] != TRAINER_CONTAINER]
        sidecars = [c for c in template.get("initContainers") or [] if c.get("restartPolicy") == "Always"]
        self.per_device = {name: amount for name, amount in device_requests(spec).items() if amount}
        self.per_pod = pod_requests({"containers": others + sidecars, "overhead": template.get("overhead")})
        beside = {name: f"{amount}m" for name, amount in self.per_device.items() if name != self.resource}
        trainer = {"resources": {"requests": beside}}
        # A node whose GPUs are all taken stays in the topology, so that a wait can be told from a misfit.
        self.beside_gpus = pod_requests({**template, "containers": [trainer, *others]})
        # Pods on the host's network would compete for the same ports.
        self.single_pod = single_pod or bool(template.get("hostNetwork"))
        self.profiles = [(p, p.network(), profile_requests(spec, p)) for p in profiles_for(spec, settings)]

    def offer(self, node: Object, free: Resources) -> Node:
        devices = min(
            max(0, free.get(name, 0) - self.per_pod.get(name, 0)) // amount
            for name, amount in self.per_device.items()
        )
        taken = min(devices, self.spec.max_devices)
        labels = dig(node, "metadata", "labels") or {}
        network, pods = self._network_and_pods(labels, free, taken)
        pods = min(pods, 1) if self.single_pod else pods
        on_gpus = self.spec.devices.type == "gpu"
        gpus = gpus_of(node, self.resource) if on_gpus else GpuFacts()
        return Node(
            name=name_of(node),
            free_devices=min(devices, MAX_DEVICES),
            device_memory_bytes=gpus.memory_bytes
            if on_gpus
            else self.per_device.get("memory", 0) // UNIT or None,
            free_memory_bytes=free.get("memory", 0) // UNIT,
            product=gpus.product,
            family=labels.get(f"{GPU}.family") if on_gpus else None,
            compute_capability=labelled_capability(labels) if on_gpus else None,
            cores_per_device=self.per_device["cpu"] / UNIT,
            free_pods=pods if pods < taken else None,
            pod_memory_bytes=self.per_pod.get("memory", 0) // UNIT,
            gpus=gpus.record,
            shared_by=gpus.shared_by,
            zone=labels.get(ZONE_LABEL) or None,
            switches=switches_of(labels),
            network=network,
        )

    def _network_and_pods(
        self, labels: Mapping[str, str], free: Resources, devices: int
    ) -> tuple[Network | None, int]:
        """Returns the first matching profile with room for all `devices`, and how many pods fit."""
        for profile, network, extra in self.profiles:
            if profile.selects(labels):
                per_device, per_pod = (
                    total(self.per_device, extra.per_gpu),
                    total(self.per_pod, extra.per_pod),
                )
                if pods := _room_for_pods(free, devices, per_device, per_pod):
                    return network, pods
        return None, _room_for_pods(free, devices, self.per_device, self.per_pod)


def _room_for_pods(free: Resources, devices: int, per_device: Resources, per_pod: Resources) -> int:
    left = total(free, {name: -amount * devices for name, amount in per_device.items()})
    if min(left.values()) < 0:
        return 0
    return min(left.get(name, 0) // amount for name, amount in per_pod.items() if amount)
