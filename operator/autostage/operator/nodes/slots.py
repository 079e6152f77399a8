"""The cluster's slots for aggregation: which there are, which a job may use, and what takes one."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from autostage.api.documents.plan import Plan
from autostage.api.hardware.cluster_settings import (
    AGGREGATOR_LABEL,
    SLOTS_LABEL,
    SWITCH_SLOT_LABEL,
    ClusterSettings,
)
from autostage.api.hardware.topology import AggregationPoint, Topology
from autostage.api.resources.job import JobSpec
from autostage.api.resources.status import PlanSummary
from autostage.operator.core.objects import Object, dig, has_ended, name_of, owning_job
from autostage.operator.core.requests import Resources, free_on, lacking, node_of, pod_requests
from autostage.operator.nodes.eligibility import closed_to, tolerations_of
from autostage.operator.nodes.hardware.location import ZONE_LABEL, switches_of

SlotKind = Literal["aggregator", "switch"]

AGGREGATOR_REQUESTS = {"cpu": "1", "memory": "1Gi"}
"""The requests of an aggregator pod. Most of the memory goes to importing torch."""
_NEEDS = pod_requests({"containers": [{"resources": {"requests": AGGREGATOR_REQUESTS}}]})
_PLATFORM_LABELS = ("kubernetes.io/os", "kubernetes.io/arch")


class SlotProvider(NamedTuple):
    """A node or a switch fabric that has aggregation slots. A job takes at most one slot of each."""

    kind: SlotKind
    name: str
    """The node's name, or for switches the network profile's."""


def declared_slots(nodes: Iterable[Object], settings: ClusterSettings) -> dict[SlotProvider, int]:
    slots = {}
    for node in nodes:
        if (label := _labels(node).get(SLOTS_LABEL, "")).isdecimal():
            slots[SlotProvider("aggregator", name_of(node))] = int(label)
    for profile in settings.network_profiles:
        if profile.switch_reduction:
            slots[SlotProvider("switch", profile.name)] = profile.switch_reduction.slots
    return {provider: count for provider, count in slots.items() if count}


def slot_providers_of(plan: Plan | PlanSummary) -> list[SlotProvider]:
    method: str | None
    if isinstance(plan, Plan):
        method, nodes = plan.exchange.method, plan.exchange.aggregators
    else:
        method, nodes = plan.exchange, [pod.node for pod in plan.aggregators or []]
    if method == "switch" and plan.network_profile:
        return [SlotProvider("switch", plan.network_profile)]
    return [SlotProvider("aggregator", node) for node in nodes]


def is_aggregator(pod: Object) -> bool:
    return AGGREGATOR_LABEL in _labels(pod)


def slot_provider_of_pod(pod: Object) -> SlotProvider | None:
    if has_ended(pod) or not owning_job(pod):
        return None
    if is_aggregator(pod) and (node := node_of(pod)):
        return SlotProvider("aggregator", node)
    profile = _labels(pod).get(SWITCH_SLOT_LABEL)
    return SlotProvider("switch", profile) if profile else None


def aggregator_tolerations(spec: JobSpec) -> list[Object]:
    return [*tolerations_of(spec), {"key": SLOTS_LABEL, "operator": "Exists"}]


def usable_providers(
    spec: JobSpec, providers: Iterable[SlotProvider], nodes: Mapping[str, Object], workers: Collection[str]
) -> list[SlotProvider]:
    """Returns the providers that a job on the `workers` may use, however full they are.

    The template's selectors are for finding its devices, and do not apply. Its image must run there, though.
    """
    # Without checkpoints it could not give a slot back, and would restart at step 1 if an aggregator died.
    if (spec.output is None or spec.output.discard) and spec.parallelism.gradient_exchange != "aggregator":
        return []
    platforms = {_platform(nodes[name]) for name in workers if name in nodes}
    tolerations = aggregator_tolerations(spec)
    return [
        provider
        for provider in providers
        if provider.kind == "switch"
        or (_platform(node := nodes[provider.name]) in platforms and not closed_to(tolerations, node))
    ]


def has_room(provider: SlotProvider, nodes: Mapping[str, Object], usage: Mapping[str, Resources]) -> bool:
    return provider.kind == "switch" or not lacking(_NEEDS, free_on(nodes[provider.name], usage))


def point_of(node: Object, slots: int) -> AggregationPoint:
    labels = _labels(node)
    zone = labels.get(ZONE_LABEL) or None
    return AggregationPoint(name=name_of(node), zone=zone, switches=switches_of(labels), slots=slots)


def offering(topology: Topology, slots: Mapping[SlotProvider, int], nodes: Mapping[str, Object]) -> Topology:
    """Returns the topology with a slot at each of these providers. `slots` has each provider's total."""
    points = [point_of(nodes[name], count) for (kind, name), count in slots.items() if kind == "aggregator"]
    workers = [
        node.model_copy(update={"network": node.network.model_copy(update={"reduces_in_switch": True})})
        if node.network and SlotProvider("switch", node.network.profile or "") in slots
        else node
        for node in topology.nodes
    ]
    return topology.model_copy(update={"nodes": workers, "aggregation_points": points})


def with_free_slots(
    topology: Topology,
    spec: JobSpec,
    nodes: Iterable[Object],
    pods: Iterable[Object],
    usage: Mapping[str, Resources],
    settings: ClusterSettings,
) -> Topology:
    """Returns the topology with the slots that no pod holds. It knows nothing of admission's grants."""
    named = {name_of(node): node for node in nodes}
    declared = declared_slots(named.values(), settings)
    taken = {
        (provider, owning_job(pod).get("uid")) for pod in pods if (provider := slot_provider_of_pod(pod))
    }
    free = {
        provider: declared[provider]
        for provider in usable_providers(spec, declared, named, [node.name for node in topology.nodes])
        if sum(provider == one for one, _ in taken) < declared[provider] and has_room(provider, named, usage)
    }
    return offering(topology, free, named)


def _labels(item: Object) -> Mapping[str, str]:
    return dig(item, "metadata", "labels") or {}


def _platform(node: Object) -> tuple[str | None, ...]:
    return tuple(map(_labels(node).get, _PLATFORM_LABELS))
