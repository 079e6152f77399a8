"""What a job's pods need around them: assignments, a place to report to, and a way to find each other."""

import hashlib
import json
from pathlib import PurePosixPath
from typing import Any

from autostage.api.documents.assignment import METRICS_PORT, RENDEZVOUS_PORT, Assignment, ReportTarget
from autostage.api.documents.plan import Plan
from autostage.operator.core.job import ATTEMPT_LABEL, CODE_LABEL, ROLE_LABEL, Job
from autostage.operator.core.objects import UID_LABEL, Object, dig, pick
from autostage.operator.core.requests import UNIT, device_requests
from autostage.operator.core.template import CODE_DIR, OUTPUT_DIR
from autostage.operator.kube.client import POLICIES, Kind

ASSIGNMENT_FILE = "assignment.json"
_RBAC = "rbac.authorization.k8s.io"


def service_account_name(job: Job) -> str:
    pod = job.spec.template.get("spec")
    return dig(pod, "serviceAccountName") or dig(pod, "serviceAccount") or job.prefix


def report_channel(job: Job) -> list[Object]:
    """The report ConfigMap, and the right of the job's pods to write that one object."""
    account = service_account_name(job)
    rule = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "resourceNames": [job.report_name],
        "verbs": ["get", "patch"],
    }
    return [
        _child(job, "v1", "ConfigMap", job.report_name),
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


def code_copy(job: Job, source: Object) -> Object:
    files = pick(source, "data", "binaryData")
    copy = _child(job, "v1", "ConfigMap", job.code_name, immutable=True, **files)
    digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
    copy["metadata"]["labels"][CODE_LABEL] = digest[:32]
    return copy


def default_claim(job: Job, name: str) -> Object | None:
    """If the claim of that name is the operator's to make. It has no owner, and outlives every job."""
    default = job.defaults.output
    if name != default.claim_name or not default.size:
        return None
    spec = {"accessModes": [default.access_mode], "resources": {"requests": {"storage": str(default.size)}}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": job.namespace},
        "spec": spec
        | ({"storageClassName": default.storage_class_name} if default.storage_class_name else {}),
    }


def unwatched_children(job: Job) -> list[tuple[Kind, str]]:
    """Kinds and names of what only its pods need, and the cache does not hold."""
    rights = [(Kind(f"{_RBAC}/v1", kind), job.report_name) for kind in ("RoleBinding", "Role")]
    others = [(kind, job.prefix) for kind in (Kind("v1", "Service"), Kind("v1", "ServiceAccount"), POLICIES)]
    return rights + others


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
    return _child(job, "v1", "ConfigMap", name, immutable=True, data=data)


def _child(job: Job, api_version: str, kind: str, name: str, **fields: Any) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": job.child_metadata(name), **fields}
