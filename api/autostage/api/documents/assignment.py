"""What a pod is told to do. `autostage run` hands its local processes the same document."""

from typing import Any

from pydantic import field_serializer

from autostage.api.base import Contract, Versioned
from autostage.api.documents.plan import Plan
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
    """The ConfigMap that the pods' ServiceAccount may patch."""

    namespace: str
    name: str


class Assignment(Versioned):
    name: str
    spec: JobSpec
    code_dirs: list[str] = []
    """Put first on the import path. The first is also the working directory."""
    report: ReportTarget | None = None
    run_id: str = ""
    """The job's UID. Attempts are ordered within one run."""
    output_dir: str | None = None
    """Shared by all ranks. Without it nothing is written. The tracer only reads it."""
    on_change: OnChange | None = None
    """What `autostage run --on-change` says."""

    # The rest is for training only.
    plan: Plan | None = None
    attempt: int = 1
    rendezvous_host: str = "127.0.0.1"
    """Resolves to the pod that holds rank 0."""
    rendezvous_port: int = RENDEZVOUS_PORT
    aggregates_here: bool = False
    """The plan's aggregators have no pods, and run beside the ranks."""
    cores_per_device: float | None = None
    """None divides all the cores that the launcher may use between its ranks."""

    @property
    def when_changed(self) -> OnChange:
        return self.on_change or (self.spec.output.on_change if self.spec.output else "Refuse")

    @field_serializer("spec")
    def _without_defaults(self, spec: JobSpec) -> dict[str, Any]:
        """An older image then refuses only the new fields that a job really uses."""
        return spec.model_dump(mode="json", exclude_defaults=True, exclude={"template", "queue"})
