"""Defaults that meet the `restricted` Pod Security level, wherever the template says nothing."""

from autostage.operator.core.objects import Object, dig

USER_ID = 65532
_IDS = ("runAsUser", "runAsGroup", "fsGroup")


def lacks_fs_group(spec: Object) -> bool:
    """Whether a pod that went through `restrict` runs as a non-root group and has no fsGroup."""
    pod = spec["securityContext"]
    return "fsGroup" not in pod and "runAsGroup" in pod and pod["runAsNonRoot"]


def set_fs_group(spec: Object) -> None:
    """Sets fsGroup. The kubelet then gives that group every file of a volume whose root it does not own."""
    if lacks_fs_group(spec):
        pod = spec["securityContext"]
        pod["fsGroup"] = pod["runAsGroup"]
        pod.setdefault("fsGroupChangePolicy", "OnRootMismatch")


def without_default_ids(pod: Object) -> Object | None:
    """Returns the pod without our default user and group IDs, or None if it has none of them."""
    context = pod["spec"].get("securityContext") or {}
    rest = {name: value for name, value in context.items() if not (name in _IDS and value == USER_ID)}
    return None if rest == context else pod | {"spec": pod["spec"] | {"securityContext": rest}}


def restrict(spec: Object) -> None:
    pod = spec.setdefault("securityContext", {})
    pod.setdefault("seccompProfile", {"type": "RuntimeDefault"})
    # Most training images start as root, which runAsNonRoot alone would refuse to run.
    if pod.setdefault("runAsNonRoot", pod.get("runAsUser") != 0):
        pod.setdefault("runAsUser", USER_ID)
        pod.setdefault("runAsGroup", USER_ID)
    for container in spec["containers"] + spec.get("initContainers", []):
        context = container.setdefault("securityContext", {})
        if context.get("runAsUser") == 0:
            context.setdefault("runAsNonRoot", False)
        # The API server refuses either of these together with a ban on escalation.
        if not context.get("privileged") and "CAP_SYS_ADMIN" not in (
            dig(context, "capabilities", "add") or []
        ):
            context.setdefault("allowPrivilegeEscalation", False)
            context.setdefault("capabilities", {}).setdefault("drop", ["ALL"])
