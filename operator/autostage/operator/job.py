"""One AutoParallelJob as the operator sees it, and the names and labels of its children."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from autostage.api.job import API_VERSION, GROUP, JOB_LABEL, KIND, JobSpec
from autostage.api.manifest import parse_job
from autostage.api.plan import Plan
from autostage.api.status import ConditionType, JobStatus
from autostage.operator.objects import Key, Object, dig, key_of, owning_job
from autostage.operator.specs.template import check_template

UID_LABEL = f"{GROUP}/job-uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"
ROLE_LABEL = f"{GROUP}/role"
"""`trace`, `train` or `aggregate`."""

_SUSPICION_SECONDS = 300
_STEM_LENGTH = 30  # leaves room in a 63-character host name for the longest suffix


@dataclass(frozen=True)
class Job:
    raw: Object

    @property
    def key(self) -> Key:
        return key_of(self.raw)

    @property
    def namespace(self) -> str:
        return self.key[0]

    @property
    def name(self) -> str:
        return self.key[1]

    @property
    def uid(self) -> str:
        return self.raw["metadata"]["uid"]

    @cached_property
    def spec(self) -> JobSpec:
        """Raises UserError for what the API server cannot check, which is the template."""
        spec = parse_job(self.raw).spec
        check_template(spec, spelling=False)
        return spec

    @cached_property
    def status(self) -> JobStatus:
        return JobStatus.model_validate(self.raw.get("status") or {})

    def adopt_spec(self, earlier: "Job") -> None:
        """Spares parsing it again."""
        if earlier.raw["metadata"]["generation"] == self.raw["metadata"]["generation"]:
            vars(self)["spec"] = earlier.spec

    def with_status(self, status: JobStatus) -> "Job":
        job = Job(self.raw)
        vars(job).update(spec=self.spec, status=status)
        return job

    @cached_property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.raw["metadata"]["creationTimestamp"])

    def since(self, kind: ConditionType) -> datetime:
        """When the condition last changed."""
        condition = self.status.condition(kind)
        return condition.last_transition_time if condition else self.created

    def suspect_node(self, now: float) -> str | None:
        failure = self.status.last_failure
        return failure.node if failure and now < failure.time.timestamp() + _SUSPICION_SECONDS else None

    @property
    def prefix(self) -> str:
        """A valid Service name. The UID keeps it apart from similar names, and from an earlier job's."""
        stem = self.name.replace(".", "-")
        stem = stem if stem[0].isalpha() else f"job-{stem}"
        return f"{stem[:_STEM_LENGTH].rstrip('-')}-{self.uid[:6]}"

    @property
    def report_name(self) -> str:
        return f"{self.prefix}-report"

    @property
    def trace_name(self) -> str:
        """Of the ConfigMap with the trace pod's assignment."""
        return f"{self.prefix}-trace"

    @property
    def trace_pod_name(self) -> str:
        return f"{self.trace_name}-{self.status.restarts}" if self.status.restarts else self.trace_name

    def attempt_name(self, attempt: int) -> str:
        return f"{self.prefix}-a{attempt}"

    def stage_pod_names(self, attempt: int, plan: Plan) -> list[str]:
        earlier: Counter[int] = Counter()
        names = []
        for pod in plan.pods:
            suffix = f"-{earlier[pod.stage]}" if earlier[pod.stage] else ""
            names.append(f"{self.attempt_name(attempt)}-stage{pod.stage}{suffix}")
            earlier[pod.stage] += 1
        return names

    def aggregator_pod_name(self, attempt: int, index: int) -> str:
        return f"{self.attempt_name(attempt)}-aggregator{index}"

    @property
    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def child_metadata(self, name: str, labels: dict[str, str] | None = None) -> Object:
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": {JOB_LABEL: self.name, UID_LABEL: self.uid, **(labels or {})},
            "ownerReferences": [{**self.reference, "controller": True, "blockOwnerDeletion": True}],
        }

    def owns(self, item: Object) -> bool:
        return owning_job(item).get("uid") == self.uid


def attempt_of(item: Object) -> int | None:
    """Tenants can edit labels, so this one may hold anything."""
    label = dig(item, "metadata", "labels", ATTEMPT_LABEL) or ""
    return int(label) if label.isdecimal() and len(label) < 8 else None
