"""The input of a decision about one job."""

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
class ObservedState:
    """Everything that the decision may depend on, as it was at `now`."""

    job: Job
    now: datetime
    settings: Settings
    pods: Sequence[Object] = ()
    """The job's own pods, and those of an earlier job of the same name."""
    config_maps: Sequence[Object] = ()
    missing: Obstacle | None = None
    """Set if something that the pods mount does not exist, or if another job has the output folder."""
    claims: Sequence[Claim] | None = None
    """The PersistentVolumeClaims that the pods mount. None while something is `missing`."""
    to_create: Sequence[Object] = ()
    """Objects that the pods mount and that the operator has yet to create."""
    locks: list[str] | None = None
    """The locks that the job has acquired on its output folder."""
    api_server: Sequence[Endpoint] | None = None
    """The API server's addresses, if the pods' NetworkPolicy needs egress rules."""
    in_queue: bool = False
    """Whether the cluster has queues, so that one of them will count the job's GPUs."""
    refusal: Obstacle | None = None
    """Set if the API server refused the last object that was to be created for the job."""
    cleanup_denial: str | None = None
    """The API server's message, if it denied the last attempt to delete an object or remove a finalizer."""
    verdict: Verdict | None = None
    """Admission's answer."""
    admission_error: Obstacle | None = None
    """Set if admission has raised an error on this job."""
    trace_nodes: Sequence[str] = ()
    """The nodes to which the trace pod must be pinned, if any."""
    may_trace: bool = True
    """Whether the job has one of its namespace's trace slots."""
    lost_nodes: Mapping[str, datetime] = field(default_factory=dict)
    """The pods' nodes that are gone or not ready, and since when."""
    partitioned_nodes: Collection[str] = ()
    """The lost nodes that became unreachable together with many others, and may still be alive."""

    def pod(self, name: str) -> Object | None:
        return next((pod for pod in self.pods if name_of(pod) == name and self.job.owns(pod)), None)

    @property
    def report_config_map(self) -> Object | None:
        return next((item for item in self.config_maps if name_of(item) == self.job.report_name), None)

    def report(self, key: str) -> str | None:
        """Returns one entry of the job's report ConfigMap. For the graph, that is its digest."""
        return dig(self.report_config_map, "data", key)
