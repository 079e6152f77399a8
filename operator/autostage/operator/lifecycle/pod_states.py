"""Reads what happened to a pod. Only the trainer container counts, so sidecars decide nothing."""

import re
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum

from autostage.api.documents.reports import BAD_NODE, NO_GPU, PEER_LOST, STOPPED, Failure
from autostage.api.errors import UserError
from autostage.api.resources.job import TRAINER_CONTAINER
from autostage.operator.core.objects import Object, condition_of, dig, has_ended, is_deleted, name_of
from autostage.operator.core.requests import node_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.specs.volumes import PREPARE_CONTAINER

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError")
_NEVER_RAN = ("StartError", "ContainerCannotRun")
_GPU_RUNTIME = re.compile(r"nvidia-container|nvidia-ctk|CDI device|/dev/(nvidia|kfd)")
_LOG_TAIL_LENGTH = 400


class Blame(IntEnum):
    """Who is at fault for a pod's failure. Where several pods fail, the lowest value is the root cause."""

    FINAL = 0
    """The job's own failure, which another attempt would repeat."""
    CLUSTER = 1
    """A disruption, such as an eviction. It does not count towards `backoffLimit`."""
    NODE = 2
    """The pod says that its node's GPU, driver or network card has failed."""
    JOB = 3
    """The job's own failure, which another attempt may get past."""
    PEER = 4
    """The pod stopped because another of the gang did."""


_BLAMES = {PEER_LOST: Blame.PEER, STOPPED: Blame.PEER, BAD_NODE: Blame.NODE, NO_GPU: Blame.NODE}


@dataclass(frozen=True)
class PodFailure:
    """How one pod failed, and who is to blame."""

    blame: Blame
    pod: str
    reason: str
    message: str
    time: datetime | None = None
    reported: bool = False
    """Whether the runtime itself named the cause, in the pod's termination message."""
    node: str | None = None
    """A node that may be at fault."""


def trainer_status(pod: Object) -> Object:
    statuses = dig(pod, "status", "containerStatuses") or []
    return next((status for status in statuses if status["name"] == TRAINER_CONTAINER), {})


def trainer_state(pod: Object) -> Object:
    return trainer_status(pod).get("state") or {}


def has_succeeded(pod: Object) -> bool:
    return dig(trainer_state(pod), "terminated", "exitCode") == 0


def has_started(pod: Object) -> bool:
    return bool({"running", "terminated"} & trainer_state(pod).keys())


def created_at(pod: Object) -> datetime:
    return datetime.fromisoformat(pod["metadata"]["creationTimestamp"])


def failure_of(name: str, pod: Object | None) -> PodFailure | None:
    """Returns how the pod failed, or None if it has not. A `pod` of None has been deleted."""
    if pod is not None and has_succeeded(pod):
        return None
    if pod is None or is_deleted(pod) or has_ended(pod):
        return _disruption(name, pod) or _failure(name, pod or {})
    exited = trainer_state(pod).get("terminated")
    if exited and condition_of(pod, "DisruptionTarget").get("status") == "True":
        return _disruption(name, pod)
    return _exit(pod, exited) if exited else None


def _disruption(name: str, pod: Object | None) -> PodFailure | None:
    target = condition_of(pod or {}, "DisruptionTarget")
    if target.get("status") == "True":
        detail = target.get("message") or target.get("reason")
        return PodFailure(Blame.CLUSTER, name, "PodEvicted", f"pod {name} was evicted: {detail}")
    if pod is None or is_deleted(pod):
        return PodFailure(Blame.CLUSTER, name, "PodDeleted", f"pod {name} was deleted")
    # Only a node sets this: Evicted, UnexpectedAdmissionError, OutOfcpu and the like.
    if (reason := dig(pod, "status", "reason")) not in (None, "DeadlineExceeded"):
        message = f"pod {name} was stopped by its node ({reason}): {dig(pod, 'status', 'message')}"
        # That is how a device plugin's failure shows.
        blame = Blame.NODE if reason == "UnexpectedAdmissionError" else Blame.CLUSTER
        return PodFailure(blame, name, "PodEvicted", message, node=node_of(pod))
    return None


def _failure(name: str, pod: Object) -> PodFailure:
    if dig(pod, "status", "reason") == "DeadlineExceeded":
        message = f"pod {name} ran for longer than the activeDeadlineSeconds in spec.template"
        return PodFailure(Blame.JOB, name, "PodFailed", message)
    sidecars = {
        c["name"] for c in pod["spec"].get("initContainers", []) if c.get("restartPolicy") == "Always"
    }
    for status in dig(pod, "status", "initContainerStatuses") or []:
        if status["name"] == PREPARE_CONTAINER and dig(status, "state", "terminated", "exitCode") == 1:
            cause = (status["state"]["terminated"].get("message") or "").strip()[-_LOG_TAIL_LENGTH:]
            message = (
                f"{cause} (pod {name}); let that user write there, or set securityContext.runAsUser in "
                "spec.template to the owner. With securityContext.fsGroup, that group takes over every file"
            )
            return PodFailure(Blame.JOB, name, "OutputFailed", message)
        if status["name"] not in sidecars and dig(status, "state", "terminated", "exitCode"):
            how = _describe(status["state"]["terminated"])
            return PodFailure(
                Blame.JOB, name, "InitFailed", f"init container {status['name']} of pod {name} {how}"
            )
    if exited := trainer_state(pod).get("terminated"):
        return _exit(pod, exited)
    return PodFailure(Blame.JOB, name, "PodFailed", f"pod {name} ended before training started")


def _exit(pod: Object, exited: Object) -> PodFailure:
    name, node = name_of(pod), node_of(pod)
    time = datetime.fromisoformat(exited["finishedAt"]) if exited.get("finishedAt") else None
    if exited.get("reason") == "OOMKilled":
        message = f"pod {name} ran out of host memory; raise the trainer's memory in spec.template"
        return PodFailure(Blame.JOB, name, "OOMKilled", message, time)
    if exited.get("reason") in _NEVER_RAN and _GPU_RUNTIME.search(exited.get("message") or ""):
        return PodFailure(Blame.NODE, name, BAD_NODE, f"pod {name} {_describe(exited)}", time, node=node)
    try:
        report = Failure.from_json(exited.get("message") or "")
    except (ValueError, UserError, RecursionError):
        return PodFailure(Blame.JOB, name, "PodFailed", f"pod {name} {_describe(exited)}", time)
    blame = _BLAMES.get(report.reason, Blame.FINAL if report.final else Blame.JOB)
    message, suspect = f"{report.message} (pod {name})", node if blame is Blame.NODE else None
    return PodFailure(blame, name, report.reason, message, time, reported=True, node=suspect)


def _describe(exited: Object) -> str:
    output = (exited.get("message") or "").strip()[-_LOG_TAIL_LENGTH:]
    return f"exited with code {exited['exitCode']}" + (f": {output}" if output else "")


def obstacle_of(pod: Object) -> Obstacle | None:
    """Why a pod does not start, where Kubernetes says so."""
    name = name_of(pod)
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return Obstacle("Unschedulable", f"pod {name} cannot be scheduled: {scheduled.get('message')}")
    for part in ("initContainerStatuses", "containerStatuses"):
        for status in dig(pod, "status", part) or []:
            waiting = dig(status, "state", "waiting") or {}
            reason, detail = waiting.get("reason"), waiting.get("message")
            if reason in _PULL_FAILURES:
                message = (
                    f"pod {name} cannot pull image {status.get('image')}; check the image and "
                    f"imagePullSecrets in spec.template, or the chart's runtimeImage: {detail or reason}"
                )
                return Obstacle("ImagePullFailed", message, final=reason == "InvalidImageName")
            if reason in _START_FAILURES:
                return Obstacle(reason, f"container {status['name']} of pod {name} cannot start: {detail}")
    return None
