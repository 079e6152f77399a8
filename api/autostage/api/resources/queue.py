"""The AutoParallelQueue resource: one team's part of the cluster."""

from typing import Annotated

from pydantic import Field, StrictBool

from autostage.api.base import Contract
from autostage.api.resources.job import CountOrZero, Section

QUEUE_KIND = "AutoParallelQueue"
QUEUE_PLURAL = "autoparallelqueues"


class Quota(Section):
    """A queue's guarantee and limit for one kind of device."""

    guaranteed: CountOrZero = 0
    """Devices that the queue gets whenever its jobs need them. Other queues may borrow the idle ones."""
    limit: CountOrZero | None = None
    """The most devices that it may hold at once, borrowed ones included. Unset means no limit."""


class TypeQuota(Quota):
    """A quota for one type of GPU."""

    product: Annotated[str, Field(pattern=r"[A-Za-z0-9]", max_length=100)]
    """Words of the GPU's name, such as H100 or A100 80GB. A GPU counts for the first entry that matches."""


class QueueSpec(Section):
    """The `spec` of an AutoParallelQueue."""

    namespaces: Annotated[
        list[Annotated[str, Field(pattern=r"^[-a-z0-9*]+$", max_length=63)]],
        Field(min_length=1, max_length=1000),
    ]
    """The namespaces whose jobs may use the queue. A * stands for any characters."""
    gpus: Quota = Field(default_factory=Quota)
    """The quota for GPUs of all types together. The guarantees in gpuTypes count towards it."""
    gpu_types: Annotated[list[TypeQuota], Field(max_length=32)] = []
    """Guarantees and limits for single types of GPU."""
    cpu_devices: Quota | None = None
    """The quota for jobs with devices.type cpu. Unset, they have no guarantee and no limit."""
    weight: Annotated[int, Field(strict=True, ge=1, le=1000)] = 1
    """Queues that borrow share the idle devices in this proportion."""
    allow_resource_claims: StrictBool | None = None
    """true admits jobs whose template has resourceClaims. The queue cannot count their devices."""
    min_run_seconds: CountOrZero | None = None
    """How long its jobs train before they may be shrunk, grown or evicted. Unset means the chart's value."""


class DeviceUsage(Contract):
    """How many devices of one kind a queue's jobs hold."""

    used: int = 0
    """Devices that the queue's jobs hold."""
    borrowed: int = 0
    """How many of them are beyond the guarantee."""


class GpuTypeUsage(Contract):
    """How many GPUs of one type a queue's jobs hold."""

    product: str
    """The product of the entry in spec.gpuTypes."""
    used: int
    """GPUs of this type that the queue's jobs hold."""


class QueueStatus(Contract):
    """The `status` of an AutoParallelQueue."""

    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    gpus: DeviceUsage = DeviceUsage()
    """The use of GPUs of all types together."""
    gpu_types: list[GpuTypeUsage] = []
    """The use of each entry of spec.gpuTypes."""
    cpu_devices: DeviceUsage = DeviceUsage()
    """The use by jobs with devices.type cpu."""
    running_jobs: int = 0
    """Jobs that hold devices."""
    waiting_jobs: int = 0
    """Traced jobs that wait for devices."""
    warnings: list[str] = []
    """Settings that are allowed, but probably not what you want."""
