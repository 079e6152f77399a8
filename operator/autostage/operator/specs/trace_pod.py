"""Builds the trace pod. No queue admits it, so it requests little, preempts nobody and has a deadline."""

from collections.abc import Sequence

from autostage.api.documents.assignment import POD_COMMAND
from autostage.api.encoding.quantity import parse_quantity
from autostage.operator.core.job import IMAGE_ANNOTATION, ROLE_LABEL, Job
from autostage.operator.core.objects import Object
from autostage.operator.core.settings import Settings
from autostage.operator.specs.pods import ASSIGNMENT, WITHOUT_GPUS, add_environment, from_template, pin
from autostage.operator.specs.volumes import add_preparation

# A quota on cpu or memory refuses a pod that does not ask for it.
_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
_MOST_REQUESTS = {"cpu": "2", "memory": "16Gi"}
"""The cap on each container's requests. Its limits stay, so it may use what the node has to spare."""
_GRACE_SECONDS = 30


def trace_pod(job: Job, settings: Settings, nodes: Sequence[str] = ()) -> Object:
    name, labels = job.trace_pod_name, {ROLE_LABEL: "trace"}
    pod, trainer = from_template(job, name, labels, settings.runtime_image, job.trace_name, writes=False)
    spec = pod["spec"]
    pod["metadata"]["annotations"][IMAGE_ANNOTATION] = trainer["image"]
    trainer["command"] = [*POD_COMMAND, "trace", ASSIGNMENT]
    for container in (*spec["containers"], *spec.get("initContainers", [])):
        resources = container.setdefault("resources", {})
        resources.pop("claims", None)
        for part in ("requests", "limits"):
            resources[part] = {
                key: amount for key, amount in resources.get(part, {}).items() if "/" not in key
            }
        for resource, most in _MOST_REQUESTS.items():
            asked = resources["requests"].get(resource, resources["limits"].get(resource, 0))
            if parse_quantity(asked) > parse_quantity(most):
                resources["requests"][resource] = most
        container.setdefault("env", [])
        add_environment(container, WITHOUT_GPUS)
    for resource, amount in _REQUESTS.items():
        if resource not in trainer["resources"]["limits"]:
            trainer["resources"]["requests"].setdefault(resource, amount)
    for field in ("resources", "resourceClaims", "priorityClassName", "priority", "preemptionPolicy"):
        spec.pop(field, None)
    if settings.trace_priority_class:
        spec["priorityClassName"] = settings.trace_priority_class
    for field, seconds in (
        ("activeDeadlineSeconds", settings.trace_timeout_seconds),
        ("terminationGracePeriodSeconds", _GRACE_SECONDS),
    ):
        spec[field] = min(spec.get(field, seconds), seconds)
    add_preparation(job, spec)
    if nodes:
        pin(spec, nodes)
    return pod
