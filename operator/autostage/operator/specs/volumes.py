"""Adds the volumes of a job's pods. They write only to its folder, and no existing file changes owner."""

import inspect
from pathlib import PurePosixPath

from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, dig, pick
from autostage.operator.core.template import ASSIGNMENT_DIR, CODE_DIR, OUTPUT_DIR
from autostage.operator.specs import prepare_volumes
from autostage.operator.specs.security import lacks_fs_group, set_fs_group

PREPARE_CONTAINER = "autostage-volumes"

_PREPARE = inspect.getsource(prepare_volumes).split('"""', 2)[2].strip()
_ROOTS = "/volumes"
_SAFE_FROM_FS_GROUP = {
    *("emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"),  # made for the pod
    *("hostPath", "nfs", "image"),  # which the kubelet leaves alone
}


def add_volumes(job: Job, spec: Object, assignment: str, writes: bool) -> None:
    """Adds Autostage's volumes to a pod spec whose first container is the trainer."""
    _mount(spec, "assignment", ASSIGNMENT_DIR, {"configMap": {"name": assignment}}, read_only=True)
    _mount(spec, "tmp", "/tmp", {"emptyDir": {}})
    # The default of 64 MB is too small for NCCL and for data loaders. This grows to the pod's memory.
    _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if job.spec.code:
        _mount(spec, "code", CODE_DIR, {"configMap": {"name": job.code_name}}, read_only=True)
    _protect_what_is_only_read(spec)
    if place := job.applied.output:
        volume, mounts = _output_volume(spec, place.claim_name), spec["containers"][0]["volumeMounts"]
        whole = {"name": volume["name"], "mountPath": OUTPUT_DIR}
        mounts.append(whole | {"readOnly": not (writes and place.path == ".")})
        if writes and place.path != ".":
            mounts.append(whole | {"mountPath": f"{OUTPUT_DIR}/{place.path}", "subPath": place.path})
    if job.applied.sets_fs_group or not _existing(spec):
        set_fs_group(spec)


def add_preparation(job: Job, spec: Object) -> None:
    """Adds the trace pod's init container that creates the output folder. The kubelet would do it as root."""
    volumes, trainer, folder = _existing(spec), spec["containers"][0], ""
    roots = {volume["name"]: f"{_ROOTS}/{index}" for index, volume in enumerate(volumes)}
    if place := job.applied.output:
        folder = str(PurePosixPath(roots[_output_volume(spec, place.claim_name)["name"]], place.path))
    elif not (roots and lacks_fs_group(spec)):
        return
    mode = "" if not lacks_fs_group(spec) else "need" if _needs_fs_group(spec) else "ask"
    # Kubernetes reads $(NAME) in a command as a variable.
    arguments = [folder.replace("$", "$$"), mode, *roots.values()]
    container = pick(trainer, "image", "imagePullPolicy", "resources", "securityContext") | {
        "name": PREPARE_CONTAINER,
        "command": ["python", "-I", "-S", "-c", _PREPARE, *arguments],
        "env": [one for one in trainer["env"] if one["name"] in ("PATH", "NVIDIA_VISIBLE_DEVICES")],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in roots.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec["initContainers"] = [container, *spec.get("initContainers", [])]


def _containers(spec: Object) -> list[Object]:
    return spec["containers"] + spec.get("initContainers", [])


def _source(volume: Object) -> tuple[str, Object]:
    return next(((kind, source) for kind, source in volume.items() if kind != "name"), ("emptyDir", {}))


def _existing(spec: Object) -> list[Object]:
    """The volumes that may hold someone's files, which an fsGroup would take over."""
    mounted = {mount["name"] for one in _containers(spec) for mount in one.get("volumeMounts", [])}
    return [
        volume
        for volume in spec["volumes"]
        if volume["name"] in mounted
        and _source(volume)[0] not in _SAFE_FROM_FS_GROUP
        and not dig(_source(volume)[1], "readOnly")
    ]


def _protect_what_is_only_read(spec: Object) -> None:
    """Marks claims that are only read as readOnly. The kubelet spares only those from the fsGroup."""
    mounts = [mount for one in _containers(spec) for mount in one.get("volumeMounts", [])]
    written = {mount["name"] for mount in mounts if not mount.get("readOnly")}
    for volume in _existing(spec):
        if volume["name"] not in written and "persistentVolumeClaim" in volume:
            volume["persistentVolumeClaim"]["readOnly"] = True


def _needs_fs_group(spec: Object) -> bool:
    """Whether the pod has a volume of its own that only root could use without an fsGroup."""
    return any(kind == "ephemeral" or _sets_a_mode(source) for kind, source in map(_source, spec["volumes"]))


def _sets_a_mode(value: object) -> bool:
    if isinstance(value, dict):
        return "defaultMode" in value or "mode" in value or any(map(_sets_a_mode, value.values()))
    return isinstance(value, list) and any(map(_sets_a_mode, value))


def _mount(spec: Object, name: str, path: str, source: Object, read_only: bool = False) -> None:
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    if not any(mount["mountPath"].rstrip("/") == path for mount in mounts):
        spec.setdefault("volumes", []).append({"name": f"autostage-{name}", **source})
        mounts.append({"name": f"autostage-{name}", "mountPath": path, "readOnly": read_only})


def _output_volume(spec: Object, claim: str) -> Object:
    """Returns the claim's volume, reusing the template's: the kubelet hangs if two volumes name one claim."""
    for volume in spec["volumes"]:
        if dig(volume, "persistentVolumeClaim", "claimName") == claim:
            if volume["persistentVolumeClaim"].pop("readOnly", False):  # That would cover the output too.
                for mount in (m for one in _containers(spec) for m in one.get("volumeMounts", [])):
                    if mount["name"] == volume["name"]:
                        mount["readOnly"] = True
            return volume
    spec["volumes"].append({"name": "autostage-output", "persistentVolumeClaim": {"claimName": claim}})
    return spec["volumes"][-1]
