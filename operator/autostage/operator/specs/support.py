"""What a job's pods need around them: assignments, a place to report to, and a way to find each other."""

from pathlib import PurePosixPath
from typing import Any

from autostage.api.assignment import METRICS_PORT, RENDEZVOUS_PORT, Assignment, ReportTarget
from autostage.api.job import GROUP
from autostage.api.plan import Plan
from autostage.operator.capacity.requests import UNIT, device_requests
from autostage.operator.job import ATTEMPT_LABEL, ROLE_LABEL, UID_LABEL, Job
from autostage.operator.objects import Object, dig
from autostage.operator.specs.template import CODE_DIR, OUTPUT_DIR

ASSIGNMENT_FILE = "assignment.json"
IMAGE_ANNOTATION = f"{GROUP}/traced-by"
"""On the report: the image that the graph is from."""
_RBAC = "rbac.authorization.k8s.io"


def service_account_name(job: Job) -> str:
    pod = job.spec.template.get("spec")
    return dig(pod, "serviceAccountName") or dig(pod, "serviceAccount") or job.prefix


def report_channel(job: Job, image: str) -> list[Object]:
    """The report ConfigMap, and the right of the job's pods to write that one object."""
    account = service_account_name(job)
    rule = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "resourceNames": [job.report_name],
        "verbs": ["get", "patch"],
    }
    report = _child(job, "v1", "ConfigMap", job.report_name)
    report["metadata"].setdefault("annotations", {})[IMAGE_ANNOTATION] = image
    return [
        report,
        *([_child(job, "v1", "ServiceAccount", account)] if account == job.prefix else []),
        _child(job, f"{_RBAC}/v1", "Role", job.report_name, rules=[rule]),
        _child(
            job,
            f"{_RBAC}/v1",
            "RoleBinding",
            job.report_name,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": job.report_name},
            subjects=[{"kind": "ServiceAccount", "name": account, "namespace": job.namespace}],
        ),
    ]


def service(job: Job) -> Object:
    spec = {
        "clusterIP": "None",
        # Ranks look each other up before any of them is ready.
        "publishNotReadyAddresses": True,
        "selector": {UID_LABEL: job.uid, ROLE_LABEL: "train"},
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}, {"name": "metrics", "port": METRICS_PORT}],
    }
    return _child(job, "v1", "Service", job.prefix, spec=spec)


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


def output_folder(job: Job) -> str | None:
    """Inside the claim."""
    return (job.spec.output.path or job.name) if job.spec.output else None


def _assignment(job: Job, name: str, **training: Any) -> Object:
    folder = output_folder(job)
    assignment = Assignment(
        name=job.name,
        spec=job.spec,
        code_dirs=[CODE_DIR] if job.spec.code else [],
        report=ReportTarget(namespace=job.namespace, name=job.report_name),
        run_id=job.uid,
        output_dir=None if folder is None else str(PurePosixPath(OUTPUT_DIR, folder)),
        **training,
    )
    data = {ASSIGNMENT_FILE: assignment.model_dump_json()}
    return _child(job, "v1", "ConfigMap", name, immutable=True, data=data)


def _child(job: Job, api_version: str, kind: str, name: str, **fields: Any) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": job.child_metadata(name), **fields}
