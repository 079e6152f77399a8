"""Which network profiles a job may use, and the resources that each adds to its pods' requests."""

from collections.abc import Sequence
from typing import NamedTuple

from autostage.api.hardware.cluster_settings import (
    NO_PROFILE,
    PROFILE_ANNOTATION,
    ClusterSettings,
    NetworkProfile,
)
from autostage.api.resources.job import JobSpec
from autostage.operator.core.objects import dig
from autostage.operator.core.requests import Resources, container_requests, parse_resources, total


class ProfileRequests(NamedTuple):
    """The extended resources, such as RDMA devices, that a network profile adds to a pod."""

    per_pod: Resources
    per_gpu: Resources

    def for_pod(self, gpus: int) -> Resources:
        return total(self.per_pod, {name: amount * gpus for name, amount in self.per_gpu.items()})


def profiles_for(spec: JobSpec, settings: ClusterSettings) -> Sequence[NetworkProfile]:
    """CPU jobs get none, because gloo speaks only TCP."""
    declined = dig(spec.template, "metadata", "annotations", PROFILE_ANNOTATION) == NO_PROFILE
    return [] if declined or spec.devices.type == "cpu" else settings.network_profiles


def profile_requests(spec: JobSpec, profile: NetworkProfile) -> ProfileRequests:
    """Leaves out the resources that the template requests itself."""
    own = container_requests(spec.trainer)
    parts = map(parse_resources, (profile.resources.per_pod, profile.resources.per_gpu))
    return ProfileRequests(*({name: part[name] for name in part if name not in own} for part in parts))
