"""A probe in a cluster: chooses the nodes, runs pods on them, and stores the result on the Nodes."""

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
from autostage.cli.cluster.connection import FORBIDDEN, NOT_FOUND, Connection
from autostage.cli.probing.installation import Installation, read_installation
from autostage.cli.probing.manifests import ProbeManifests
from autostage.cli.probing.node_selection import assign_pods, most_common_profile, sample_nodes
from autostage.cli.probing.runner import Say, run_probe
from autostage.operator.core.objects import Object, dig, name_of
from autostage.operator.core.requests import GPU, free_on
from autostage.operator.nodes.inventory import topology_for
from autostage.placement.hardware.measured import links_of

_RANK_MEMORY = {"cpu": "512Mi", "gpu": "2Gi"}
_DEFAULT_RANKS = {"cpu": 2, "gpu": MAX_DEVICES}
_ONLY_ADMINISTRATORS = "; the figures hold for every team, so changing them takes the right to patch nodes"


@dataclass(frozen=True)
class ProbeOptions:
    """The options of `autostage probe --cluster`."""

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


class ClusterProbe:
    """One probe of a cluster. Creating it reads the nodes and decides which of them get pods."""

    def __init__(self, connection: Connection, options: ProbeOptions, say: Say) -> None:
        self._connection, self._options, self._say = connection, options, say
        nodes, installation = _nodes(connection, options), self._installation()
        has_gpus = any(free_on(node, {}).get(GPU) for node in nodes)
        spec = _job_spec(options.device_type or ("gpu" if has_gpus else "cpu"), options.tolerate)
        settings = _with_network(installation.settings, options.network, spec.devices.type)
        idle = topology_for(spec, nodes, (), settings=settings)
        profile = most_common_profile(idle.nodes)
        if options.network not in (None, NO_PROFILE, profile):
            raise UserError(f"none of these nodes has network profile {options.network} and its resources")
        self._represented_nodes = [node.name for node in idle.nodes if _profile_of(node) == profile]
        now = topology_for(spec, nodes, self._pods(), settings=settings)
        free = [node for node in now.nodes if node.free_devices and _profile_of(node) == profile]
        left_out = _left_out(now, profile)
        if sum(node.free_devices for node in free) < 2 or (options.names and len(free) < len(nodes)):
            missing = sorted(set(options.names) - {node.name for node in free})
            need = f"cannot use {', '.join(missing)}" if missing else "needs two free devices"
            raise UserError(
                f"the probe {need} ({left_out or 'there is only one'}); wait, or choose others with --node, "
                "--devices, --network or --tolerate",
                "NodesBusy",
            )
        if left_out:
            say(f"Left out: {left_out}.")
        chosen = sample_nodes(free, len(options.names) or options.max_nodes)
        name = f"autostage-probe-{secrets.token_hex(3)}"
        assignment = ProbeAssignment(
            device_type=spec.devices.type,
            network_profile=profile,
            pods=assign_pods(chosen, options.ranks or _DEFAULT_RANKS[spec.devices.type], profile is not None),
            rendezvous_host=f"{name}-0.{name}.{connection.namespace}.svc",
            join_seconds=options.start_seconds,
            trial_seconds=options.trial_seconds,
            cores_per_device=1,
        )
        self.manifests = ProbeManifests(name, assignment, spec, installation)
        self._annotation = links_annotation(spec.devices.type, profile is not None)

    def run(self) -> ProbeResult:
        pods = self.manifests.assignment.pods
        nodes = format_count(len({pod.node for pod in pods}), "node")
        self._say(
            f"Starting {format_count(len(pods), 'pod')} on {nodes}, in {self._connection.namespace} ..."
        )
        return run_probe(self._connection, self.manifests, self._say)

    def check_may_store(self) -> None:
        """Raises UserError if the user may not patch nodes, so that this is known before measuring."""
        _annotate(self._connection, self._represented_nodes[0], {self._annotation: ""}, dry_run=True)

    def store(self, result: ProbeResult) -> int:
        """Annotates every node that the sample represents, and returns how many.

        Busy nodes are included, so that none keeps older figures.
        """
        text = links_of(result).model_dump_json(exclude_none=True)
        for name in self._represented_nodes:
            _annotate(self._connection, name, {self._annotation: text})
        return len(self._represented_nodes)

    def _installation(self) -> Installation:
        options = self._options
        try:
            found = read_installation(self._connection, options.operator_namespace)
        except UserError as error:
            if not options.image or error.reason not in (FORBIDDEN, "NoOperator"):
                raise
            found = Installation(options.image, ClusterSettings())
        settings = read_settings(options.values) if options.values else found.settings
        return found._replace(image=options.image or found.image, settings=settings)

    def _pods(self) -> list[Object]:
        running = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        try:
            return dig(self._connection.get("/api/v1/pods", running), "items") or []
        except UserError as error:
            if error.reason != FORBIDDEN:
                raise
        self._say("You may not list all pods, so the nodes are taken to be free.")
        return []


def forget(connection: Connection, options: ProbeOptions) -> int:
    """Removes the stored figures from the nodes, and returns how many had any."""
    keys = links_annotations(options.device_type)
    marked = [
        n for n in _nodes(connection, options) if any(dig(n, "metadata", "annotations", k) for k in keys)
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


def _nodes(connection: Connection, options: ProbeOptions) -> list[Object]:
    try:
        listed = connection.get("/api/v1/nodes", {"labelSelector": options.selector or ""})
    except UserError as error:
        if error.reason != FORBIDDEN:
            raise
        raise UserError(
            "you may not list nodes, which the probe needs; ask an administrator", FORBIDDEN
        ) from None
    nodes = {name_of(node): node for node in dig(listed, "items") or []}
    among = f" with the labels {options.selector}" if options.selector else ""
    for name in options.names:
        if name not in nodes:
            raise UserError(f"there is no node {name}{among}; see `kubectl get nodes`")
    if not nodes:
        raise UserError(f"there is no node{among}; see `kubectl get nodes --show-labels`")
    return [nodes[name] for name in dict.fromkeys(options.names or nodes)]


def _job_spec(device_type: DeviceType, tolerate: Sequence[str]) -> JobSpec:
    """Returns the spec of a made-up job, so that the probe gets nodes and pods by the rules for jobs."""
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
    """Returns how many nodes cannot be used for each cause, in words."""
    causes = Counter(topology.excluded)
    for node in topology.nodes:
        if not node.free_devices:
            causes["busy"] += 1
        elif _profile_of(node) != profile:
            causes[f"without room on network profile {profile}"] += 1
    return ", ".join(f"{format_count(count, 'node')} {cause}" for cause, count in causes.items())
