"""Builds a job's small objects: the report ConfigMap and its RBAC, Service, code copy and default claim."""

import hashlib
import json
from typing import Any

from autostage.api.documents.assignment import METRICS_PORT, RENDEZVOUS_PORT
from autostage.operator.core.job import CODE_LABEL, ROLE_LABEL, Job
from autostage.operator.core.objects import UID_LABEL, Object, dig, pick
from autostage.operator.kube.client import POLICIES, Kind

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
        child_object(job, "v1", "ConfigMap", job.report_name),
        *([child_object(job, "v1", "ServiceAccount", account)] if account == job.prefix else []),
        child_object(job, f"{_RBAC}/v1", "Role", job.report_name, rules=[rule]),
        child_object(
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
    return child_object(job, "v1", "Service", job.prefix, spec=spec)


def code_copy(job: Job, source: Object) -> Object:
    files = pick(source, "data", "binaryData")
    copy = child_object(job, "v1", "ConfigMap", job.code_name, immutable=True, **files)
    digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
    copy["metadata"]["labels"][CODE_LABEL] = digest[:32]
    return copy


def default_claim(job: Job, name: str) -> Object | None:
    """Returns the chart's default claim, if that is its name. It has no owner, and outlives every job."""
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
    """Returns the kinds and names of the uncached objects that can go once the job's pods have."""
    rights = [(Kind(f"{_RBAC}/v1", kind), job.report_name) for kind in ("RoleBinding", "Role")]
    others = [(kind, job.prefix) for kind in (Kind("v1", "Service"), Kind("v1", "ServiceAccount"), POLICIES)]
    return rights + others


def child_object(job: Job, api_version: str, kind: str, name: str, **fields: Any) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": job.child_metadata(name), **fields}
