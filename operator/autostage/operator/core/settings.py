"""The operator's configuration. The chart passes each field as AUTOSTAGE_<FIELD>."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.manifests.job_defaults import JobDefaults
from autostage.api.manifests.validation import validate
from autostage.operator.core.objects import Object, dig
from autostage.operator.core.template import check_default_template

_USUAL_STOP_LIMIT_SECONDS = 900
_AS_JSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


class SchedulingSettings(BaseModel, frozen=True):
    """The settings that admission reads: how long jobs run, wait and stop when they share devices."""

    min_run_seconds: NonNegativeInt = 300
    patience_seconds: NonNegativeInt = 3600
    max_stop_seconds: PositiveInt | None = None

    def stop_limit_seconds(self, needed_seconds: int) -> int:
        """Returns the longest grace period allowed to a job in a queue whose checkpoint takes that long."""
        return self.max_stop_seconds or max(_USUAL_STOP_LIMIT_SECONDS, needed_seconds)

    def stop_wait_seconds(self, job: Object | None) -> int:
        """Returns how long other jobs should expect this job's pods to take to stop."""
        granted: int = dig(job, "status", "plan", "stopSeconds") or 0
        return max(self.stop_limit_seconds(0), granted)


class Settings(SchedulingSettings, frozen=True):
    """All of the operator's settings. The chart's values.yaml explains each."""

    runtime_image: str
    pod_ip: str = "127.0.0.1"
    pod_name: str | None = None
    namespace: str = "default"
    lease_name: str = "autostage-operator"
    port: int = 8080
    log_level: str = "INFO"
    planning_timeout_seconds: PositiveFloat = 120
    planners: PositiveInt = 2
    planner_memory_mib: NonNegativeInt = 1536
    watch_namespaces: Annotated[list[str], _AS_JSON] = []
    namespace_selector: str = ""
    """A label selector, as for kubectl's --selector. The namespaces that it matches are watched too."""
    system_namespaces: Annotated[list[str], _AS_JSON] = ["kube-*", "openshift*"]
    """Glob patterns of the namespaces that are never watched."""
    max_traces_per_namespace: PositiveInt = 32
    trace_timeout_seconds: PositiveInt = 3600
    trace_priority_class: str = ""
    bad_node_seconds: PositiveInt = 600
    stuck_pod_seconds: PositiveFloat = 30
    start_timeout_seconds: PositiveFloat = 1800
    lost_node_seconds: PositiveFloat = 60
    resync_seconds: PositiveFloat = 300
    network_policies: bool = True
    egress_rules: Literal["Auto", "Always"] = "Auto"
    metrics_peers: Annotated[list[dict[str, Any]], _AS_JSON] = []
    scrape_annotations: bool = False
    cluster: ClusterSettings = ClusterSettings()
    """Passed as JSON."""
    job_defaults: JobDefaults = JobDefaults()
    """Passed as JSON."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        variables = {field: f"AUTOSTAGE_{field.upper()}" for field in cls.model_fields}
        values: dict[str, Any] = {f: environment[v] for f, v in variables.items() if v in environment}
        for field, model, at in (
            ("cluster", ClusterSettings, ()),
            ("job_defaults", JobDefaults, ("jobDefaults",)),
        ):
            try:
                document = json.loads(values.get(field, "{}"))
            except ValueError as error:
                raise UserError(f"{variables[field]} is not JSON: {error}") from None
            values[field] = validate(model, document, at)
        check_default_template(values["job_defaults"].template)
        return validate(cls, values)
