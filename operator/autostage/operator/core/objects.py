"""Functions that read Kubernetes objects.

The objects stay raw JSON, which costs a fifth of the CPU of typed models.
"""

from typing import Any

from autostage.api.resources.job import GROUP, JOB_LABEL, KIND

Object = dict[str, Any]
Key = tuple[str, str]
"""Namespace and name."""

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
"""The key of a pod's required node affinity."""
UID_LABEL = f"{GROUP}/job-uid"
FINALIZER = f"{GROUP}/job-tracking"
"""Keeps a stage pod until the job's status says how it ended."""


def dig(value: Any, *path: str) -> Any:
    """The value at `path`, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def name_of(item: Object) -> str:
    return item["metadata"]["name"]


def key_of(item: Object) -> Key:
    return dig(item, "metadata", "namespace") or "", dig(item, "metadata", "name") or ""


def is_deleted(item: Object) -> bool:
    return dig(item, "metadata", "deletionTimestamp") is not None


def has_ended(pod: Object) -> bool:
    """Whether the pod has succeeded or failed, and so no longer holds anything on its node."""
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def condition_of(item: Object, kind: str) -> Object:
    return next((c for c in dig(item, "status", "conditions") or [] if c.get("type") == kind), {})


def is_ready(node: Object) -> bool:
    """A node without a Ready condition counts as ready, since a hand-written node list may omit it."""
    return condition_of(node, "Ready").get("status", "True") == "True"


def owning_job(item: Object) -> Object:
    """The owner reference to an AutoParallelJob, or an empty dict."""
    for owner in dig(item, "metadata", "ownerReferences") or []:
        if owner["kind"] == KIND and owner["apiVersion"].startswith(f"{GROUP}/") and owner.get("controller"):
            return owner
    return {}


def owner_key(item: Object) -> Key | None:
    """Returns the key of the job that an object was created for. An orphan is known by its labels."""
    labels = dig(item, "metadata", "labels") or {}
    name = owning_job(item).get("name") or (UID_LABEL in labels and labels.get(JOB_LABEL))
    name = name or (is_tracked(item) and name_of(item))  # Its finalizer must go even without labels.
    return (key_of(item)[0], name) if name else None


def is_tracked(pod: Object) -> bool:
    """Whether the pod still has the operator's finalizer."""
    return FINALIZER in (dig(pod, "metadata", "finalizers") or ())


def pick(item: Object | None, *names: str) -> Object:
    return {name: item[name] for name in names if item and name in item}
