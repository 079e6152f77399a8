"""A probe's result as a table for the terminal."""

from collections.abc import Iterator

from autostage.api.encoding.units import format_bytes, format_count, format_seconds
from autostage.api.hardware.links import Links
from autostage.api.probe import Finding, ProbeResult
from autostage.cli.terminal.escaping import printable
from autostage.placement.hardware.measured import links_of

_SPANS = {
    "pod": "within a pod",
    "node": "between pods",
    "rack": "within a rack",
    "racks": "across racks",
    "zones": "across zones",
}


def result_lines(result: ProbeResult) -> Iterator[str]:
    """Yields plain columns, so that no terminal crops a figure."""
    library = "NCCL" if result.device_type == "gpu" else "gloo"
    over = f", over network profile {result.network_profile}" if result.network_profile else ""
    nodes = format_count(len({pod.node for pod in result.pods}), "node")
    yield f"{len(result.pods_by_rank())} {result.device_type.upper()} ranks on {nodes}, with {library}{over}"
    yield ""
    rows = [("Where", "What", "Latency", "Rate", "", "At", "Between")]
    rows += [_row(result, finding) for finding in result.findings]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield printable("  ".join(map(str.ljust, row, widths)).rstrip())
    yield from _racks(links_of(result))


def _row(result: ProbeResult, finding: Finding) -> tuple[str, str, str, str, str, str, str]:
    count, latency = len(finding.ranks), finding.speed.latency_seconds
    what = {"messages": f"{count // 2} messages at once", "all-reduce": f"all-reduce of {count}"}
    return (
        _SPANS[finding.span],
        what.get(finding.pattern, finding.pattern),
        f"{latency * 1e6:.3g} us" if latency < 999.5e-6 else format_seconds(latency),
        _rate(finding.speed.bytes_per_second, "B/s"),
        _rate(finding.speed.bytes_per_second * 8, "bit/s"),
        format_bytes(finding.size_bytes),
        _members(result, finding),
    )


def _members(result: ProbeResult, finding: Finding) -> str:
    pods = result.pods_by_rank()
    nodes = list(dict.fromkeys(pods[rank].node for rank in finding.ranks))
    if len(nodes) == 1:
        joint = " and " if len(finding.ranks) == 2 else " to "
        return f"ranks {finding.ranks[0]}{joint}{finding.ranks[-1]} on {nodes[0]}"
    return " and ".join(nodes) if len(nodes) == 2 else f"{nodes[0]} and {len(nodes) - 1} more"


def _rate(per_second: float, unit: str) -> str:
    for prefix in "kMG":
        if (per_second := per_second / 1000) < 999.5:
            return f"{per_second:.3g} {prefix}{unit}"
    return f"{per_second / 1000:.3g} T{unit}"


def _racks(links: Links) -> Iterator[str]:
    if links.uplink_bytes_per_second:
        yield f"\nA rack's nodes share an uplink of {_rate(links.uplink_bytes_per_second * 8, 'bit/s')}."
    elif links.oversubscription:
        yield "\nThese nodes did not fill a rack's uplink. More of them might."
