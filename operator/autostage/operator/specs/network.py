"""What a network profile adds to a job's stage pods. What the template sets wins."""

from collections.abc import Sequence
from typing import NamedTuple

from autostage.api.hardware.cluster_settings import (
    NO_PROFILE,
    PROFILE_ANNOTATION,
    SWITCH_SLOT_LABEL,
    ClusterSettings,
    NetworkProfile,
)
from autostage.api.resources.job import JobSpec
from autostage.operator.capacity.requests import Resources, container_requests, parse_resources, total
from autostage.operator.objects import Object, dig

_SWITCH_VARIABLES = {"CollNet": "NCCL_COLLNET_ENABLE", "NVLS": "NCCL_NVLS_ENABLE"}


class ProfileRequests(NamedTuple):
    per_pod: Resources
    per_gpu: Resources

    def for_pod(self, gpus: int) -> Resources:
        return total(self.per_pod, {name: amount * gpus for name, amount in self.per_gpu.items()})


def profiles_for(spec: JobSpec, settings: ClusterSettings) -> Sequence[NetworkProfile]:
    """CPU jobs get none, because gloo speaks only TCP."""
    declined = dig(spec.template, "metadata", "annotations", PROFILE_ANNOTATION) == NO_PROFILE
    return [] if declined or spec.devices.type == "cpu" else settings.network_profiles


def profile_requests(spec: JobSpec, profile: NetworkProfile) -> ProfileRequests:
    own = container_requests(spec.trainer)
    parts = map(parse_resources, (profile.resources.per_pod, profile.resources.per_gpu))
    return ProfileRequests(*({name: part[name] for name in part if name not in own} for part in parts))


def join_network(pod: Object, trainer: Object, profile: NetworkProfile) -> None:
    """The profile's annotations and capabilities."""
    metadata = pod["metadata"]
    metadata["annotations"] = (
        profile.annotations | metadata["annotations"] | {PROFILE_ANNOTATION: profile.name}
    )
    if profile.capabilities:
        capabilities = trainer["securityContext"].setdefault("capabilities", {})
        capabilities["add"] = list(dict.fromkeys([*capabilities.get("add", []), *profile.capabilities]))


def set_switch_reduction(pod: Object, trainer: Object, profile: NetworkProfile, has_slot: bool) -> None:
    """Here the template does not win: the switches' resources are shared, and NCCL fails without them."""
    if profile.switch_reduction is None:
        return
    names = sorted({_SWITCH_VARIABLES[feature] for feature in profile.switch_reduction.features})
    others = [variable for variable in trainer["env"] if variable["name"] not in names]
    trainer["env"] = [*({"name": name, "value": str(int(has_slot))} for name in names), *others]
    if has_slot:
        pod["metadata"]["labels"][SWITCH_SLOT_LABEL] = profile.name


def refusal_advice(item: Object, refusal: str) -> str:
    """For a pod that the API server refused, where that may be for something that its profile added."""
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
