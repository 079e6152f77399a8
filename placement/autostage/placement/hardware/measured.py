"""Reduces the trials of `autostage probe` to the figures that plans are costed by."""

from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import median_high, median_low

from autostage.api.hardware.link_costs import with_links
from autostage.api.hardware.links import MAX_PRODUCTS, Links
from autostage.api.hardware.topology import InnerLinks, Speed, Topology
from autostage.api.probe import Finding, ProbeResult, Span

_SHARED_BELOW = 0.85
"""Pairs that together get less than this part of what each gets alone are on one link."""


def with_probe(topology: Topology, result: ProbeResult) -> Topology:
    """Returns the topology with the link speeds that a probe measured."""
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
        inner={product: _inner(findings) for product, findings in islice(inside.items(), MAX_PRODUCTS)},
        network=near,
        oversubscription=near and across and max(near.bytes_per_second / across.bytes_per_second, 1),
        uplink_bytes_per_second=across and _uplink(_of(result.findings, "racks", "messages"), across),
        zones=messages("zones"),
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


def _uplink(trials: Sequence[Finding], alone: Speed) -> float | None:
    """Returns the capacity between racks, from trials in which many pairs sent at once.

    Returns None if no trial saturated the uplink.
    """
    full = [
        trial.speed.bytes_per_second
        for trial in trials
        if trial.speed.bytes_per_second < _SHARED_BELOW * alone.bytes_per_second * (len(trial.ranks) // 2)
    ]
    # Pairs that compete lose packets, and the link carries at least what one pair got.
    return max(median_low(full), alone.bytes_per_second) if full else None
