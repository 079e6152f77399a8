"""Checks a job's pod template for settings that Autostage would have to ignore."""

from typing import Any

from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import NO_PROFILE, PROFILE_ANNOTATION
from autostage.api.resources.job import TRAINER_CONTAINER, JobSpec
from autostage.operator.core.objects import dig
from autostage.operator.core.requests import accelerators_in, container_requests, gpu_resource, pod_requests
from autostage.operator.core.template_fields import unknown_fields

ASSIGNMENT_DIR = "/etc/autostage"
CODE_DIR = "/code"
OUTPUT_DIR = "/output"

_SET_BY_AUTOSTAGE = {
    "nodeName": "the plan chooses the nodes; narrow them with nodeSelector or affinity",
    "hostname": "pods find each other by the host names that Autostage gives them; remove it",
    "subdomain": "pods find each other through the job's own Service; remove it",
}


def check_template(spec: JobSpec, field_names: bool = True) -> None:
    """Raises UserError for a bad template.

    The operator does not check `field_names`, and leaves that to the API server, which may know newer fields.
    """
    if field_names and spec.template:
        for message in unknown_fields(spec.template, "V1PodTemplateSpec", "spec.template"):
            raise UserError(message, "InvalidTemplate")
    for field, advice in _problems(spec).items():
        raise UserError(f"spec.template.spec.{field}: {advice}", "InvalidTemplate")
    if dig(spec.template, "metadata", "annotations", PROFILE_ANNOTATION) not in (None, NO_PROFILE):
        raise UserError(
            f"spec.template.metadata.annotations: {PROFILE_ANNOTATION} can only be {NO_PROFILE}, which keeps "
            "the job on TCP; a profile comes with its nodes, so choose those with nodeSelector",
            "InvalidTemplate",
        )


def check_default_template(template: dict[str, Any]) -> None:
    """Checks the chart's default template. It must suit every kind of job, or it would fail running ones."""
    training, devices = {"steps": 1, "global_batch_size": 1}, {"type": "cpu"}
    mounts = {"code": {"config_map": "code"}, "output": {}}
    try:
        check_template(
            JobSpec(entrypoint="a:b", training=training, devices=devices, template=template, **mounts),
            field_names=False,
        )
    except UserError as error:
        raise UserError(error.message.replace("spec.template", "jobDefaults.template", 1)) from None


def _problems(spec: JobSpec) -> dict[str, str]:
    pod = spec.template.get("spec") or {}
    trainer = f"containers[{TRAINER_CONTAINER}]"
    problems = {field: advice for field, advice in _SET_BY_AUTOSTAGE.items() if pod.get(field)}
    if pod.get("restartPolicy") not in (None, "Never"):
        problems["restartPolicy"] = "a job's pods restart together; remove it and set spec.backoffLimit"
    if pod.get("automountServiceAccountToken") is False:
        problems["automountServiceAccountToken"] = "pods report to the operator with that token; remove it"
    for field in ("command", "args"):
        if spec.trainer.get(field):
            problems[f"{trainer}.{field}"] = "Autostage starts spec.entrypoint with spec.params; remove it"
    if accelerators_in(container_requests(spec.trainer)) > (spec.devices.type == "gpu"):
        problems[f"{trainer}.resources"] = (
            f"these are for each device, so a job of type gpu may ask for one {gpu_resource(spec)} and a "
            "job of type cpu for none; ask for GPUs in spec.devices"
        )
    reserved = {
        ASSIGNMENT_DIR: True,
        CODE_DIR: spec.code,
        OUTPUT_DIR: spec.output and not spec.output.discard,
    }
    for mount in spec.trainer.get("volumeMounts") or []:
        if reserved.get(path := mount["mountPath"].rstrip("/")):
            problems[f"{trainer}.volumeMounts"] = f"Autostage mounts a volume at {path}; choose another path"
    return problems


def uncounted_accelerators(spec: JobSpec) -> str | None:
    """Returns an error message if other containers ask for GPUs that a queue would not charge the job for."""
    pod, devices = spec.template.get("spec") or {}, spec.min_devices * (spec.devices.type == "gpu")
    others = [one for one in pod.get("containers") or [] if one["name"] != TRAINER_CONTAINER]
    trainer = {"resources": {"requests": {gpu_resource(spec): devices}}}
    if accelerators_in(pod_requests(pod | {"containers": [trainer, *others]})) <= devices:
        return None
    return (
        "spec.template: another container asks for GPUs, which the job's queue could not count; remove that"
    )


def warnings_for(spec: JobSpec) -> dict[str, str]:
    """Returns a message for each likely mistake in the template, by the reason of its Event."""
    warnings = {}
    if dig(spec.template, "spec", "containers") and not spec.trainer:
        warnings["NoTrainerContainer"] = (
            f"no container in spec.template is named {TRAINER_CONTAINER}, so all of them run as sidecars "
            "and training uses the default image"
        )
    return warnings
