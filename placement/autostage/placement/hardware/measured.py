"""Puts what `autostage probe` found in the place of a topology's assumed figures."""

from collections.abc import Iterable, Sequence
from statistics import median_high, median_low
from typing import Any

from autostage.api.links import Links
from autostage.api.probe import Finding, ProbeResult, Span
from autostage.api.topology import Fabric, InnerLinks, Network, Speed, Topology
from autostage.placement.hardware.network import BYTES_PER_GIGABIT

_SHARED_BELOW = 0.85
"""Pairs that together get less than this part of what each gets alone are on one link."""


def with_probe(topology: Topology, result: ProbeResult) -> Topology:
    return with_links(topology, links_of(result))


def links_of(result: ProbeResult) -> Links:
    def messages(span: Span) -> Speed | None:
        return _typical(_of(result.findings, span, "message"))

    pods = result.pods_by_rank()
    inside: dict[str, list[Finding]] = {}
    for finding in result.findings:
        if finding.span in ("pod", "node"):
            inside.setdefault(pods[finding.ranks[0]].product or "", []).append(finding)
    across = messages("racks")
    near = messages("rack") or across
    return Links(
        device_type=result.device_type,
        network_profile=result.network_profile,
        measured_at=result.measured_at,
        inner={product: _inner(findings) for product, findings in inside.items()},
        network=near,
        oversubscription=near and across and max(near.bytes_per_second / across.bytes_per_second, 1),
        uplink_bytes_per_second=across and _uplink(_of(result.findings, "racks", "messages"), across),
        zones=messages("zones"),
    )


def with_links(topology: Topology, links: Links) -> Topology:
    """Figures of the other type of device change nothing, since gloo and NCCL get different rates."""
    if links.device_type != topology.device_type:
        return topology
    profile, nodes = links.network_profile, list(topology.nodes)
    for index, node in enumerate(nodes):
        if profile and node.network and node.network.profile == profile:
            nodes[index] = node.model_copy(update={"network": _network(node.network, links.network)})
    over = f" over network profile {profile}" if profile else ""
    note = f"Links are costed as `autostage probe` measured them{over} on {links.measured_at:%Y-%m-%d}."
    return topology.model_copy(
        update={
            "nodes": nodes,
            "fabric": _fabric(topology.fabric, links),
            # Where both were measured, only pods without a profile show what `between_pods` stands for.
            "inner_links": links.inner | topology.inner_links
            if profile
            else topology.inner_links | links.inner,
            "notes": [*topology.notes, note],
        }
    )


def _of(findings: Iterable[Finding], span: Span, pattern: str) -> list[Finding]:
    return [finding for finding in findings if (finding.span, finding.pattern) == (span, pattern)]


def _typical(findings: Sequence[Finding]) -> Speed | None:
    """The median, so that one bad cable does not stand for the cluster."""
    if not findings:
        return None
    return Speed(
        bytes_per_second=median_low(finding.speed.bytes_per_second for finding in findings),
        latency_seconds=median_high(finding.speed.latency_seconds for finding in findings),
    )


def _inner(findings: Sequence[Finding]) -> InnerLinks:
    inner = InnerLinks(
        message=_typical(_of(findings, "pod", "message")),
        between_pods=_typical(_of(findings, "node", "message")),
    )
    for ring in _of(findings, "pod", "all-reduce")[:1]:
        step_seconds = max(ring.speed.latency_seconds / (2 * (len(ring.ranks) - 1)), 1e-8)
        inner.ring = Speed(bytes_per_second=ring.speed.bytes_per_second, latency_seconds=step_seconds)
        inner.ring_ranks = min(len(ring.ranks), 1024)
    return inner


def _uplink(crowds: Sequence[Finding], alone: Speed) -> float | None:
    full = [
        crowd.speed.bytes_per_second
        for crowd in crowds
        if crowd.speed.bytes_per_second < _SHARED_BELOW * alone.bytes_per_second * (len(crowd.ranks) // 2)
    ]
    # Pairs that compete lose packets, and the link carries at least what one pair got.
    return max(median_low(full), alone.bytes_per_second) if full else None


def _network(network: Network, speed: Speed | None) -> Network:
    if speed is None:
        return network
    return network.model_copy(
        update={
            "gigabits_per_second": speed.bytes_per_second / BYTES_PER_GIGABIT,
            "latency_microseconds": speed.latency_seconds * 1e6,
        }
    )


def _fabric(fabric: Fabric, links: Links) -> Fabric:
    changes: dict[str, Any] = {}
    if links.network_profile is None:
        changes["tcp"] = _network(fabric.tcp, links.network)
    if links.oversubscription:
        changes["oversubscription"] = links.oversubscription
    # A declared uplink that the probe did not fill stands: a whole rack might.
    if links.uplink_bytes_per_second:
        changes["uplink_gigabits_per_second"] = links.uplink_bytes_per_second / BYTES_PER_GIGABIT
    if links.zones:
        changes["zone_gigabits_per_second"] = links.zones.bytes_per_second / BYTES_PER_GIGABIT
        changes["zone_latency_microseconds"] = links.zones.latency_seconds * 1e6
    return fabric.model_copy(update=changes)
