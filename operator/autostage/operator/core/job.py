"""One AutoParallelJob as the operator sees it, and the names and labels of its children."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import PurePosixPath

from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.api.manifests.job_defaults import JobDefaults, merged
from autostage.api.manifests.reading import parse_job
from autostage.api.resources.job import API_VERSION, GROUP, JOB_LABEL, KIND, JobSpec, Output
from autostage.api.resources.status import Applied, ConditionType, JobStatus, OutputPlace
from autostage.operator.core.objects import UID_LABEL, Key, Object, dig, key_of, owning_job
from autostage.operator.core.template import check_template

ATTEMPT_LABEL = f"{GROUP}/attempt"
ROLE_LABEL = f"{GROUP}/role"
"""`trace`, `train` or `aggregate`."""
OUTPUT_ANNOTATION = f"{GROUP}/output-lock"
"""The folder locks of a pod that may write to an output folder."""
IMAGE_ANNOTATION = f"{GROUP}/image"
"""The image that a trace pod was created with, which a webhook may have rewritten in its spec."""
QUEUE_LABEL = f"{GROUP}/queue"
CODE_LABEL = f"{GROUP}/code-digest"

MAX_SPEC_BYTES = 128 * 1024
TOO_LARGE = "tooLarge"
"""The key that marks the cached copy of a job whose spec was too large to keep."""

_STEM_LENGTH = 30  # leaves room in a 63-character host name for the longest suffix


@dataclass(frozen=True)
class Job:
    """A read-only view of one AutoParallelJob. Its spec and status are parsed on first use."""

    raw: Object
    defaults: JobDefaults = field(default_factory=JobDefaults)

    @cached_property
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
        """The spec with the cluster's defaults. Its `output` is complete, or None if nothing is kept.

        Raises UserError for a bad template, which the API server cannot check.
        """
        written, place = self._written, self.applied.output
        output = place and (written.output or Output()).model_copy(
            update={"claim_name": place.claim_name, "path": place.path}
        )
        template = merged(self.defaults.template, written.template)
        spec = written.model_copy(update={"output": output, "template": template})
        check_template(spec, field_names=False)
        return spec

    @cached_property
    def _written(self) -> JobSpec:
        if self.raw.get(TOO_LARGE):
            raise UserError(
                f"spec is too large or nested too deeply; the limit is {MAX_SPEC_BYTES // 1024} KiB, so "
                "move large values from params or the template to the code's ConfigMap or a volume"
            )
        return parse_job(self.raw).spec

    @cached_property
    def status(self) -> JobStatus:
        return JobStatus.model_validate(self.raw.get("status") or {})

    @property
    def applied(self) -> Applied:
        """`status.applied`, with the output folder filled in as soon as it can be determined."""
        status, applied = self.status, self.status.applied or Applied()
        if applied.output or applied.discards_output:
            return applied
        output, default = self._written.output or Output(), self.defaults.output.claim_name
        # The previous release wrote no `applied`, and ran a job without `output` while keeping nothing.
        predates_applied = status.phase and not status.applied and (status.attempt or not default)
        if output.discard or (predates_applied and not self._written.output):
            return applied.model_copy(update={"discards_output": True})
        if not (claim := output.claim_name or default):
            return applied
        path = PurePosixPath("" if output.claim_name else self.namespace, output.path or self.name)
        return applied.model_copy(update={"output": OutputPlace(claim_name=claim, path=str(path))})

    def reuse_parsed_spec(self, earlier: "Job") -> None:
        """Takes the parsed spec from an earlier view of this job, if the spec has not changed since."""
        if all(earlier.raw["metadata"][key] == self.raw["metadata"][key] for key in ("uid", "generation")):
            vars(self).update(_written=earlier._written, spec=earlier.spec)

    def with_status(self, status: JobStatus) -> "Job":
        """Returns a view with another status. `raw` still has the stored one."""
        job = Job(self.raw, self.defaults)
        vars(job).update(_written=self._written, spec=self.spec, status=status)
        return job

    @cached_property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.raw["metadata"]["creationTimestamp"])

    def since(self, kind: ConditionType) -> datetime:
        """When the condition last changed."""
        condition = self.status.condition(kind)
        return condition.last_transition_time if condition else self.created

    def image(self, runtime_image: str) -> str:
        """Returns the image that a new pod of the job gets."""
        return self.applied.image or self.spec.trainer.get("image") or runtime_image

    @property
    def prefix(self) -> str:
        """The start of its children's names. It is a valid Service name, and the UID makes it unique."""
        stem = self.name.replace(".", "-")
        stem = stem if stem[0].isalpha() else f"job-{stem}"
        return f"{stem[:_STEM_LENGTH].rstrip('-')}-{self.uid[:6]}"

    @property
    def report_name(self) -> str:
        return f"{self.prefix}-report"

    @property
    def code_name(self) -> str:
        """The name of the ConfigMap with the job's own copy of its code."""
        return f"{self.prefix}-code"

    @property
    def trace_name(self) -> str:
        """The name of the ConfigMap with the trace pod's assignment."""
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
    """Returns the number in the attempt label, or None. A tenant can edit the label to anything."""
    label = dig(item, "metadata", "labels", ATTEMPT_LABEL) or ""
    return int(label) if label.isdecimal() and len(label) < 8 else None
