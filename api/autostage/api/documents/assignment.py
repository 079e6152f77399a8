"""The instructions that a pod reads. `autostage run` gives its local processes the same document."""

from typing import Any

from pydantic import field_serializer

from autostage.api.base import Contract
from autostage.api.documents.plan import Plan
from autostage.api.documents.version import JobDocument
from autostage.api.resources.job import JobSpec, OnChange

POD_COMMAND = ("python", "-m", "autostage.runtime.pod")
"""Followed by `trace FILE`, `train FILE --pod INDEX` or `aggregate FILE --pod INDEX`, where FILE holds an
`Assignment`. The index is into the plan's pods, or into its aggregators."""

POD_IP_VARIABLE = "AUTOSTAGE_POD_IP"
"""Servers in a pod bind this address."""

RENDEZVOUS_PORT = 29500
METRICS_PORT = 9400
"""Stage pods serve /metrics and /healthz here."""


class ReportTarget(Contract):
    """The ConfigMap that a job's pods report to, which their ServiceAccount may patch."""

    namespace: str
    name: str


class Assignment(JobDocument):
    """The job to trace or train, with the plan and addresses of one attempt."""

    name: str
    spec: JobSpec
    code_dirs: list[str] = []
    """Folders that go first on the import path. The first is also the working directory."""
    report: ReportTarget | None = None
    run_id: str = ""
    """The job's UID. Attempts are ordered within one run."""
    output_dir: str | None = None
    """The output folder, which all ranks share and the tracer only reads. With None nothing is written."""
    on_change: OnChange | None = None
    """The value of `autostage run --on-change`, which overrides the spec's."""

    # The rest is for training only.
    plan: Plan | None = None
    attempt: int = 1
    rendezvous_host: str = "127.0.0.1"
    """A name or address of the pod that holds rank 0."""
    rendezvous_port: int = RENDEZVOUS_PORT
    aggregates_here: bool = False
    """The plan's aggregators have no pods, and run beside the ranks."""
    cores_per_device: float | None = None
    """None divides all the cores that the launcher may use between its ranks."""

    @property
    def when_changed(self) -> OnChange:
        """What to do if the output folder holds another run."""
        return self.on_change or (self.spec.output.on_change if self.spec.output else None) or "Refuse"

    @field_serializer("spec")
    def _without_operator_fields(self, spec: JobSpec) -> dict[str, Any]:
        """The template may be large, and only the operator reads it and the queue."""
        return spec.model_dump(mode="json", exclude={"template", "queue"})
