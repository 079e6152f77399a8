"""How a job's PersistentVolumeClaims narrow the nodes that it can use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from autostage.api.resources.job import JobSpec
from autostage.operator.core.objects import Object, dig, has_ended, key_of, name_of
from autostage.operator.core.requests import free_on, gpu_resource, node_of
from autostage.operator.nodes.eligibility import exclusion, selects

_MAX_TRACE_NODES = 32


@dataclass(frozen=True)
class Claim:
    """What placement needs to know of one PersistentVolumeClaim and its volume."""

    namespace: str
    name: str
    access_modes: tuple[str, ...]
    bound: bool = True
    node_selector: Object | None = None
    """The bound volume's node affinity."""
    export: tuple[str, str] | None = field(default=None, repr=False)
    """The storage system and the path in it. Claims of other namespaces may lead to the same files."""

    @property
    def single_node(self) -> bool:
        return not {"ReadWriteMany", "ReadOnlyMany"} & set(self.access_modes)

    @property
    def single_pod(self) -> bool:
        return "ReadWriteOncePod" in self.access_modes

    def attached_nodes(self, pods: Iterable[Object]) -> set[str]:
        """Returns the nodes where pods use a single-node claim. kube-scheduler does not check this."""
        if not self.single_node:
            return set()
        users = (
            pod
            for pod in pods
            if key_of(pod)[0] == self.namespace and not has_ended(pod) and self.name in claims_in(pod["spec"])
        )
        return {node for node in map(node_of, users) if node}

    def exclusion(self, node: Object, attached: set[str]) -> str | None:
        """Returns why a pod on this node could not mount the claim, or None."""
        if not selects(self.node_selector, node):
            return f"out of reach of claim {self.name}"
        if attached and (self.single_pod or name_of(node) not in attached):
            return f"without claim {self.name}, which a pod on {min(attached)} is using"
        return None


def claims_in(pod_spec: Object | None) -> list[str]:
    names = (dig(volume, "persistentVolumeClaim", "claimName") for volume in dig(pod_spec, "volumes") or [])
    return [name for name in names if isinstance(name, str)]


def claim_names(spec: JobSpec) -> list[str]:
    output = [spec.output.claim_name] if spec.output and spec.output.claim_name else []
    return list(dict.fromkeys(output + claims_in(spec.template.get("spec"))))


def modes_in_use(spec: JobSpec, name: str, offered: Sequence[str]) -> tuple[str, ...]:
    """Returns the access modes that apply. ReadOnlyMany does not if the job writes to the claim."""
    sources = (dig(volume, "persistentVolumeClaim") for volume in dig(spec.template, "spec", "volumes") or [])
    written = (spec.output is not None and spec.output.claim_name == name) or any(
        dig(source, "claimName") == name and not dig(source, "readOnly") for source in sources
    )
    return tuple(mode for mode in offered if not (written and mode == "ReadOnlyMany")) or tuple(offered)


def trace_nodes(
    spec: JobSpec, claims: Sequence[Claim], nodes: Iterable[Object], pods: Iterable[Object]
) -> list[str]:
    """The nodes that the trace pod must choose from. Empty leaves it to the scheduler."""
    for claim in claims:
        if attached := claim.attached_nodes(pods):
            return sorted(attached)
    if spec.devices.type == "cpu" or all(claim.bound for claim in claims):
        return []
    # A volume that waits for its first pod is made where that pod runs, which must be near GPUs.
    resource = gpu_resource(spec)
    gpus = {name_of(node): free_on(node, {}).get(resource, 0) for node in nodes if not exclusion(spec, node)}
    most = max(gpus.values(), default=0)
    return sorted(name for name, count in gpus.items() if count == most > 0)[:_MAX_TRACE_NODES]
