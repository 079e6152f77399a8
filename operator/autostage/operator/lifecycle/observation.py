"""Everything that a decision about one job may depend on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, dig, name_of
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Obstacle, Verdict
from autostage.operator.nodes.claims import Claim
from autostage.operator.specs.isolation import Endpoint


@dataclass(frozen=True)
class Observation:
    job: Job
    now: datetime
    settings: Settings
    pods: Sequence[Object] = ()
    """The job's own, and those of an earlier job of the same name."""
    config_maps: Sequence[Object] = ()
    missing: Obstacle | None = None
    """Something that the pods would mount does not exist, or is another job's."""
    claims: Sequence[Claim] | None = None
    """The PersistentVolumeClaims that the pods mount. None while something is `missing`."""
    to_make: Sequence[Object] = ()
    """What they would mount, and is the operator's to make."""
    locks: list[str] | None = None
    """On its output folder."""
    api_server: Sequence[Endpoint] | None = None
    """Where it is, if the pods need rules for egress."""
    in_queue: bool = False
    refusal: Obstacle | None = None
    """The API server refused the last object that was made for the job."""
    cleanup_denial: str | None = None
    """The API server's message, if it denied the last attempt to delete an object or remove a finalizer."""
    verdict: Verdict | None = None
    """Admission's answer."""
    trouble: Obstacle | None = None
    """Admission has failed on the job."""
    trace_nodes: Sequence[str] = ()
    may_trace: bool = True
    """The namespace has a slot for another trace pod."""
    lost_nodes: Mapping[str, datetime] = field(default_factory=dict)
    """Those of the pods that are not ready, and since when."""
    silent_nodes: Collection[str] = ()
    """Those of them that fell silent together with many others."""

    def pod(self, name: str) -> Object | None:
        return next((pod for pod in self.pods if name_of(pod) == name and self.job.owns(pod)), None)

    @property
    def report_config_map(self) -> Object | None:
        return next((item for item in self.config_maps if name_of(item) == self.job.report_name), None)

    def report(self, key: str) -> str | None:
        """For the graph it is a digest."""
        return dig(self.report_config_map, "data", key)
