"""What a probe would find on a network whose rates are known."""

from datetime import UTC, datetime

from autostage.api.hardware.topology import Speed
from autostage.api.probe import Finding, ProbeGang, ProbePod, ProbeResult
from autostage.runtime.probing.sampling import trials_of


def racks(*sizes: int, zone: str | None = None, **pod: object) -> list[ProbePod]:
    return [
        ProbePod(node=f"{zone or ''}r{rack}n{index}", zone=zone, switches=[f"r{rack}"], **pod)
        for rack, size in enumerate(sizes)
        for index in range(size)
    ]


def probed(
    pods: list[ProbePod], node: float = 1e8, uplink: float = 1e12, inside: float = 1e9, **gang: object
) -> ProbeResult:
    findings = []
    for trial in trials_of(ProbeGang(pods=pods)):
        pairs = len(trial.ranks) // 2 if trial.pattern == "messages" else 1
        rates = {
            "pod": inside,
            "node": inside / 2,
            "rack": node,
            "racks": min(node * pairs, uplink),
            "zones": 1e6,
        }
        speed = Speed(bytes_per_second=rates[trial.span], latency_seconds=5e-5)
        findings.append(Finding(**dict(trial), speed=speed, size_bytes=2**20))
    return ProbeResult(pods=pods, findings=findings, measured_at=datetime(2030, 1, 2, tzinfo=UTC), **gang)
