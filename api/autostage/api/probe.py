"""The documents of `autostage probe`, which measures links: its pods' assignment and their result."""

from itertools import accumulate, pairwise
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from autostage.api.base import Contract, Versioned
from autostage.api.documents.assignment import RENDEZVOUS_PORT
from autostage.api.hardware.cluster_settings import ProfileName
from autostage.api.hardware.topology import Speed
from autostage.api.resources.job import DeviceType

PROBE_COMMAND = ("python", "-m", "autostage.runtime.probing")
"""Followed by `FILE --pod INDEX`, where FILE holds a `ProbeAssignment`."""

Span = Literal["pod", "node", "rack", "racks", "zones"]
"""How far apart a trial's ranks are: in one pod, node or rack, or in several racks or zones."""


class ProbePod(Contract):
    """One pod of a probe, and where its node is in the network."""

    node: str
    ranks: Annotated[int, Field(ge=1, le=1024)] = 1
    product: str | None = None
    zone: str | None = None
    switches: list[str] = []


class ProbeGang(Versioned):
    """The pods of one probe, which start and measure together."""

    device_type: DeviceType = "cpu"
    network_profile: ProfileName | None = None
    pods: Annotated[list[ProbePod], Field(min_length=1)]

    def ranks_by_pod(self) -> list[range]:
        return [range(*ends) for ends in pairwise(accumulate((pod.ranks for pod in self.pods), initial=0))]

    def pods_by_rank(self) -> list[ProbePod]:
        return [pod for pod in self.pods for _ in range(pod.ranks)]


class ProbeAssignment(ProbeGang):
    """The instructions that each pod of a probe reads."""

    rendezvous_host: str = "127.0.0.1"
    """A name or address of the first pod."""
    rendezvous_port: int = RENDEZVOUS_PORT
    join_seconds: Annotated[float, Field(gt=0)] = 120
    trial_seconds: Annotated[float, Field(gt=0, le=60)] = 1.0
    cores_per_device: float | None = None
    """None divides all the cores that a pod may use between its ranks."""


class Trial(Contract):
    """One measurement to take: a traffic pattern among some of the probe's ranks."""

    span: Span
    pattern: Literal["message", "messages", "all-reduce"]
    """`message` has one pair of ranks send, and `messages` several pairs at once."""
    ranks: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=2)]
    """For messages, each sender and then its receiver."""


class Finding(Trial):
    """A trial with the speed that it measured."""

    speed: Speed
    """For messages: the one-way latency, and the rate of all pairs together. For an all-reduce: the
    latency of a whole call on one number, and what NCCL's tests call bus bandwidth."""
    size_bytes: int
    """The size of the message at which the rate was measured."""


class ProbeResult(ProbeGang):
    """Everything that one probe measured."""

    measured_at: AwareDatetime
    findings: list[Finding]

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        ranks = sum(pod.ranks for pod in self.pods)
        if any(max(finding.ranks) >= ranks for finding in self.findings):
            raise ValueError(f"a finding names a rank beyond the pods' {ranks}")
        return self
