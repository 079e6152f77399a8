"""What a network profile adds to a job's stage pods. What the template sets wins."""

from autostage.api.hardware.cluster_settings import (
    NO_PROFILE,
    PROFILE_ANNOTATION,
    SWITCH_SLOT_LABEL,
    NetworkProfile,
)
from autostage.operator.core.objects import Object, dig

_SWITCH_VARIABLES = {"CollNet": "NCCL_COLLNET_ENABLE", "NVLS": "NCCL_NVLS_ENABLE"}


def join_network(pod: Object, trainer: Object, profile: NetworkProfile) -> None:
    """Adds the profile's annotations and capabilities to the pod."""
    metadata = pod["metadata"]
    metadata["annotations"] = (
        profile.annotations | metadata["annotations"] | {PROFILE_ANNOTATION: profile.name}
    )
    if profile.capabilities:
        capabilities = trainer["securityContext"].setdefault("capabilities", {})
        capabilities["add"] = list(dict.fromkeys([*capabilities.get("add", []), *profile.capabilities]))


def set_switch_reduction(pod: Object, trainer: Object, profile: NetworkProfile, has_slot: bool) -> None:
    """Lets NCCL reduce in the switches only if the job has a slot there.

    This overrides the template: the switches' resources are shared, and NCCL fails when they run out.
    """
    if profile.switch_reduction is None:
        return
    names = sorted({_SWITCH_VARIABLES[feature] for feature in profile.switch_reduction.features})
    others = [variable for variable in trainer["env"] if variable["name"] not in names]
    trainer["env"] = [*({"name": name, "value": str(int(has_slot))} for name in names), *others]
    if has_slot:
        pod["metadata"]["labels"][SWITCH_SLOT_LABEL] = profile.name


def refusal_advice(item: Object, refusal: str) -> str:
    """Returns advice to append to a refusal, if the pod's network profile may have caused it."""
    name = dig(item, "metadata", "annotations", PROFILE_ANNOTATION)
    if name in (None, NO_PROFILE):
        return ""
    over_tcp = (
        f"to train over TCP, apply the job again with the annotation {PROFILE_ANNOTATION}: {NO_PROFILE}"
    )
    if "PodSecurity" in refusal:
        return (
            f"; network profile {name} adds capabilities, which Pod Security allows only in a namespace "
            f"labelled pod-security.kubernetes.io/enforce=privileged; {over_tcp} in spec.template"
        )
    return f"; the pod has the settings of network profile {name}; {over_tcp} in spec.template"
