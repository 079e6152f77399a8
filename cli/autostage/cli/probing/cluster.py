"""A probe in a cluster: from the nodes that were asked for to the figures on them."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autostage.api.encoding.units import format_count
from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import NO_PROFILE, ClusterSettings
from autostage.api.hardware.links import links_annotation, links_annotations
from autostage.api.hardware.topology import Node, Topology
from autostage.api.manifests.helm_values import read_settings
from autostage.api.probe import ProbeAssignment, ProbeResult
from autostage.api.resources.job import MAX_DEVICES, TRAINER_CONTAINER, DeviceType, JobSpec
from autostage.cli.jobs.connection import FORBIDDEN, NOT_FOUND, Connection
from autostage.cli.probing.installation import Installation, read_installation
from autostage.cli.probing.manifests import ClusterProbe
from autostage.cli.probing.seats import commonest_profile, pods_on, sample
from autostage.cli.probing.session import Say, conduct
from autostage.operator.capacity.requests import GPU, free_on
from autostage.operator.inventory import topology_for
from autostage.operator.objects import Object, dig, name_of
from autostage.placement.hardware.measured import links_of

_RANK_MEMORY = {"cpu": "512Mi", "gpu": "2Gi"}
_USUAL_RANKS = {"cpu": 2, "gpu": MAX_DEVICES}
_ONLY_ADMINISTRATORS = "; the figures hold for every team, so changing them takes the right to patch nodes"


@dataclass(frozen=True)
class Wishes:
    operator_namespace: str
    names: Sequence[str] = ()
    selector: str | None = None
    max_nodes: int = 16
    device_type: DeviceType | None = None
    ranks: int | None = None
    network: str | None = None
    tolerate: Sequence[str] = ()
    image: str | None = None
    values: Sequence[Path] = ()
    trial_seconds: float = 1.0
    start_seconds: float = 600


class Survey:
    """Reads the cluster, and settles on the pods."""

    def __init__(self, connection: Connection, wishes: Wishes, say: Say) -> None:
        self._connection, self._wishes, self._say = connection, wishes, say
        nodes, installation = _nodes(connection, wishes), self._installation()
        has_gpus = any(free_on(node, {}).get(GPU) for node in nodes)
        spec = _spec(wishes.device_type or ("gpu" if has_gpus else "cpu"), wishes.tolerate)
        settings = _with_network(installation.settings, wishes.network, spec.devices.type)
        idle = topology_for(spec, nodes, (), settings=settings)
        profile = commonest_profile(idle.nodes)
        if wishes.network not in (None, NO_PROFILE, profile):
            raise UserError(f"none of these nodes has network profile {wishes.network} and its resources")
        self._alike = [node.name for node in idle.nodes if _profile_of(node) == profile]
        now = topology_for(spec, nodes, self._pods(), settings=settings)
        free = [node for node in now.nodes if node.free_devices and _profile_of(node) == profile]
        left_out = _left_out(now, profile)
        if sum(node.free_devices for node in free) < 2 or (wishes.names and len(free) < len(nodes)):
            missing = sorted(set(wishes.names) - {node.name for node in free})
            need = f"cannot use {', '.join(missing)}" if missing else "needs two free devices"
            raise UserError(
                f"the probe {need} ({left_out or 'there is only one'}); wait, or choose others with --node, "
                "--devices, --network or --tolerate",
                "NodesBusy",
            )
        if left_out:
            say(f"Left out: {left_out}.")
        chosen = sample(free, len(wishes.names) or wishes.max_nodes)
        name = f"autostage-probe-{secrets.token_hex(3)}"
        assignment = ProbeAssignment(
            device_type=spec.devices.type,
            network_profile=profile,
            pods=pods_on(chosen, wishes.ranks or _USUAL_RANKS[spec.devices.type], profile is not None),
            rendezvous_host=f"{name}-0.{name}.{connection.namespace}.svc",
            join_seconds=wishes.start_seconds,
            trial_seconds=wishes.trial_seconds,
            cores_per_device=1,
        )
        self.probe = ClusterProbe(name, assignment, spec, installation)
        self._annotation = links_annotation(spec.devices.type, profile is not None)

    def run(self) -> ProbeResult:
        pods = self.probe.assignment.pods
        nodes = format_count(len({pod.node for pod in pods}), "node")
        self._say(
            f"Starting {format_count(len(pods), 'pod')} on {nodes}, in {self._connection.namespace} ..."
        )
        return conduct(self._connection, self.probe, self._say)

    def check_may_store(self) -> None:
        _annotate(self._connection, self._alike[0], {self._annotation: ""}, dry_run=True)

    def store(self, result: ProbeResult) -> int:
        """On every node that the sample stands for, busy or not, so that none keeps older figures."""
        text = links_of(result).model_dump_json(exclude_none=True)
        for name in self._alike:
            _annotate(self._connection, name, {self._annotation: text})
        return len(self._alike)

    def _installation(self) -> Installation:
        wishes = self._wishes
        try:
            found = read_installation(self._connection, wishes.operator_namespace)
        except UserError as error:
            if not wishes.image or error.reason not in (FORBIDDEN, "NoOperator"):
                raise
            found = Installation(wishes.image, ClusterSettings())
        settings = read_settings(wishes.values) if wishes.values else found.settings
        return found._replace(image=wishes.image or found.image, settings=settings)

    def _pods(self) -> list[Object]:
        running = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        try:
            return dig(self._connection.get("/api/v1/pods", running), "items") or []
        except UserError as error:
            if error.reason != FORBIDDEN:
                raise
        self._say("You may not list all pods, so the nodes are taken to be free.")
        return []


def forget(connection: Connection, wishes: Wishes) -> int:
    """Returns how many nodes had figures."""
    keys = links_annotations(wishes.device_type)
    marked = [
        n for n in _nodes(connection, wishes) if any(dig(n, "metadata", "annotations", k) for k in keys)
    ]
    for node in marked:
        _annotate(connection, name_of(node), dict.fromkeys(keys))
    return len(marked)


def _annotate(connection: Connection, node: str, values: Object, dry_run: bool = False) -> None:
    patch, query = {"metadata": {"annotations": values}}, {"dryRun": "All"} if dry_run else {}
    try:
        connection.send("PATCH", f"/api/v1/nodes/{node}", patch, query, _ONLY_ADMINISTRATORS)
    except UserError as error:
        if error.reason != NOT_FOUND:  # An autoscaler may have removed it since.
            raise


def _nodes(connection: Connection, wishes: Wishes) -> list[Object]:
    try:
        listed = connection.get("/api/v1/nodes", {"labelSelector": wishes.selector or ""})
    except UserError as error:
        if error.reason != FORBIDDEN:
            raise
        raise UserError(
            "you may not list nodes, which the probe needs; ask an administrator", FORBIDDEN
        ) from None
    nodes = {name_of(node): node for node in dig(listed, "items") or []}
    among = f" with the labels {wishes.selector}" if wishes.selector else ""
    for name in wishes.names:
        if name not in nodes:
            raise UserError(f"there is no node {name}{among}; see `kubectl get nodes`")
    if not nodes:
        raise UserError(f"there is no node{among}; see `kubectl get nodes --show-labels`")
    return [nodes[name] for name in dict.fromkeys(wishes.names or nodes)]


def _spec(device_type: DeviceType, tolerate: Sequence[str]) -> JobSpec:
    """The probe takes nodes by the rules for a job."""
    trainer = {"name": TRAINER_CONTAINER, "resources": {"requests": {"memory": _RANK_MEMORY[device_type]}}}
    tolerations = [{"key": key, "operator": "Exists"} for key in tolerate]
    return JobSpec.model_validate(
        {
            "entrypoint": "none:none",
            "training": {"steps": 1, "globalBatchSize": 1},
            "devices": {"type": device_type, "max": MAX_DEVICES},
            "template": {"spec": {"containers": [trainer], "tolerations": tolerations}},
        }
    )


def _with_network(settings: ClusterSettings, network: str | None, device_type: DeviceType) -> ClusterSettings:
    if network is None:
        return settings
    profiles = [profile for profile in settings.network_profiles if profile.name == network]
    if network != NO_PROFILE and not profiles:
        known = ", ".join([*(profile.name for profile in settings.network_profiles), NO_PROFILE])
        raise UserError(f"there is no network profile {network}; pass --network with one of: {known}")
    if profiles and device_type == "cpu":
        raise UserError("CPU ranks talk over TCP alone; leave --network out, or pass --devices gpu")
    return settings.model_copy(update={"network_profiles": profiles})


def _profile_of(node: Node) -> str | None:
    return node.network.profile if node.network else None


def _left_out(topology: Topology, profile: str | None) -> str:
    causes = Counter(topology.excluded)
    for node in topology.nodes:
        if not node.free_devices:
            causes["busy"] += 1
        elif _profile_of(node) != profile:
            causes[f"without room on network profile {profile}"] += 1
    return ", ".join(f"{format_count(count, 'node')} {cause}" for cause, count in causes.items())
