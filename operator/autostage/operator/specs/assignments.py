"""Builds the ConfigMaps that tell a job's pods what to do: one for the trace, and one for each attempt."""

from pathlib import PurePosixPath
from typing import Any

from autostage.api.documents.assignment import Assignment, ReportTarget
from autostage.api.documents.plan import Plan
from autostage.operator.core.job import ATTEMPT_LABEL, Job
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import UNIT, device_requests
from autostage.operator.core.template import CODE_DIR, OUTPUT_DIR
from autostage.operator.specs.children import child_object

ASSIGNMENT_FILE = "assignment.json"


def trace_assignment(job: Job) -> Object:
    return _assignment(job, job.trace_name)


def attempt_assignment(job: Job, attempt: int, plan: Plan) -> Object:
    config_map = _assignment(
        job,
        job.attempt_name(attempt),
        plan=plan,
        attempt=attempt,
        rendezvous_host=f"{job.stage_pod_names(attempt, plan)[0]}.{job.prefix}.{job.namespace}.svc",
        cores_per_device=device_requests(job.spec)["cpu"] / UNIT,
    )
    config_map["metadata"]["labels"][ATTEMPT_LABEL] = str(attempt)
    return config_map


def _assignment(job: Job, name: str, **training: Any) -> Object:
    place = job.applied.output
    assignment = Assignment(
        name=job.name,
        spec=job.spec,
        code_dirs=[CODE_DIR] if job.spec.code else [],
        report=ReportTarget(namespace=job.namespace, name=job.report_name),
        run_id=job.uid,
        output_dir=str(PurePosixPath(OUTPUT_DIR, place.path)) if place else None,
        **training,
    )
    data = {ASSIGNMENT_FILE: assignment.model_dump_json()}
    return child_object(job, "v1", "ConfigMap", name, immutable=True, data=data)
