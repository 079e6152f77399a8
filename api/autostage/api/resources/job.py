"""The AutoParallelJob resource. The CRD and the CLI's validation both come from these models."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, model_validator

from autostage.api.base import Contract

GROUP = "autostage.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "AutoParallelJob"
PLURAL = "autoparalleljobs"

JOB_LABEL = f"{GROUP}/job"
STAGE_LABEL = f"{GROUP}/stage"
TRAINER_CONTAINER = "trainer"

MAX_NAME_LENGTH = 63
MAX_DEVICES = 4096
_INT32_MAX = 2**31 - 1
_OBJECT_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
_DOTTED_NAME = r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*"

DeviceType = Literal["gpu", "cpu"]
Precision = Literal["fp32", "bf16"]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]
PodLayout = Literal["Auto", "PerStage", "PerNode"]
ExchangePin = Literal["auto", "ring", "hierarchical", "aggregator"]
Compression = Literal["none", "bf16", "powersgd"]
OnChange = Literal["Refuse", "Resume", "Restart"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so the API server takes 1e3 for 1000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(strict=True, ge=1, le=_INT32_MAX), BeforeValidator(_whole)]
CountOrZero = Annotated[int, Field(strict=True, ge=0, le=_INT32_MAX), BeforeValidator(_whole)]
Degree = Annotated[int, Field(strict=True, ge=1, le=MAX_DEVICES), BeforeValidator(_whole)]
ObjectName = Annotated[str, Field(pattern=_OBJECT_NAME, max_length=253)]
_UNSTORED = Field(json_schema_extra=lambda schema: schema.__delitem__("default"))
"""For the default of a field that a release lacks. The API server would fill it in on running jobs, and that
release's operator, which goes on for a while in an upgrade, would refuse them."""


class Section(Contract):
    """Part of a manifest, read as the API server reads it: a null is unset, an unknown key an error."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Code(Section):
    config_map: ObjectName
    """A ConfigMap in the job's namespace. Its files can be imported and are the working directory."""


class TrainingSettings(Section):
    steps: Count
    """Number of optimizer steps."""
    global_batch_size: Count
    """Samples in one optimizer step, over all devices."""
    micro_batch_size: Count | None = None
    """Makes the loss the mean over groups of this many samples, as gradient accumulation does."""
    seed: CountOrZero = 0
    """Seeds the initial weights, the shuffling and dropout."""
    shuffle: StrictBool = True
    """Reshuffle a map-style data set for each epoch."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """bf16 runs the forward pass under autocast; weights and optimizer state keep their type."""
    gradient_compression: Annotated[Compression, _UNSTORED] = "none"
    """Replicas exchange rounded or low-rank gradients. That changes the result, so unset means none."""
    compression_rank: Annotated[int, Field(strict=True, ge=1, le=1024), BeforeValidator(_whole)] | None = None
    """The rank of powersgd's approximation; unset means 4. Higher is closer, and sends more."""
    compile: StrictBool | None = None
    """true runs each stage through torch.compile, and false none. Unset does so where it should pay."""
    max_grad_norm: Annotated[float, Field(strict=True, gt=0)] | None = None
    """Clip gradients to this L2 norm over the whole model. Unset means no clipping."""
    checkpoint_every_steps: Count | None = None
    """Steps between checkpoints; unset means every 10 minutes. The end and SIGTERM save one too."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    eval_every_steps: Count | None = None
    """Steps between passes over eval_dataset. One always follows the last step."""
    loader_workers: Annotated[int, Field(strict=True, ge=0, le=256), BeforeValidator(_whole)] = 0
    """Processes that prepare each reading rank's batches. With 0, a GPU rank has one and a CPU rank none."""
    peer_timeout_seconds: Count = 600
    """How long a rank may wait on a stuck peer before the attempt ends and names it."""
    stall_timeout_seconds: Count | None = None
    """The attempt ends if training stands still this long. Unset means 30 minutes, or more for slow steps."""


class Devices(Section):
    type: DeviceType = "gpu"
    """gpu, or cpu, where a device is one process with its share of the cores."""
    min: Degree = 1
    """Fewest devices to train on."""
    max: Degree | None = None
    """Most devices to train on. Defaults to the fewest that min and the parallelism pins allow."""


class Parallelism(Section):
    stages: Degree | None = None
    """Pipeline stages: groups of devices that each hold a part of the model."""
    replicas: Degree | None = None
    """Data-parallel copies of each stage."""
    tensor: Degree | None = None
    """Devices that share each attention and MLP block."""
    microbatches: Degree | None = None
    """Forward passes of each replica in one step."""
    schedule: Schedule | None = None
    """Order of forward and backward passes in a pipeline."""
    sharded: StrictBool | None = None
    """true spreads weights and optimizer state over the replicas (FSDP); false copies them (DDP)."""
    recompute: StrictBool | None = None
    """true recomputes activations in the backward pass on every stage; false does so on none."""
    gradient_exchange: Annotated[ExchangePin, _UNSTORED] = "auto"
    """Replicas add up gradients by all-reduce, by node and rack, or on aggregators. Unset means auto."""
    bucket_mib: Annotated[int, Field(strict=True, ge=1, le=4096), BeforeValidator(_whole)] | None = None
    """Replicas exchange gradients in buckets of this size."""
    streams: Annotated[StrictBool, _UNSTORED] = False
    """true runs independent ops of a stage on several CUDA streams, as CUDA graphs where shapes allow."""
    pod_layout: PodLayout = "Auto"
    """A pod for each stage on a node, or one for all of them. Auto shares a pod where that is 5% faster."""
    placer: Literal["auto", "dp", "learned"] = "auto"
    """dp cuts a chain by dynamic programming, learned may also branch and loop, and auto takes the faster."""


class Output(Section):
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim in the job's namespace; unset means the cluster's default. ReadWriteOnce
    confines the job to one node."""
    path: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """Folder inside the claim; unset means the job's name. On the default claim it is under the namespace."""
    on_change: Annotated[OnChange, _UNSTORED] = "Refuse"
    """If the folder holds another run, Resume goes on from it and Restart moves it aside. Unset refuses."""
    discard: Annotated[StrictBool, _UNSTORED] = False
    """true keeps nothing: no model and no checkpoints, so the job is never resized or evicted."""

    @property
    def names_a_place(self) -> bool:
        return self.claim_name is not None or self.path is not None


class JobSpec(Section):
    entrypoint: Annotated[str, Field(pattern=rf"^{_DOTTED_NAME}:{_DOTTED_NAME}$", max_length=256)]
    """module:function. The function returns an autostage.runtime.Training."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the entrypoint."""
    code: Code | None = None
    """Where the entrypoint's module comes from, if not from the image."""
    training: TrainingSettings
    """What is computed. The result does not depend on the plan."""
    devices: Devices = Field(default_factory=Devices)
    """The kind and number of devices."""
    parallelism: Parallelism = Field(default_factory=Parallelism)
    """Optional pins. The planner chooses whatever is left unset."""
    output: Output | None = None
    """Where the model, metrics and checkpoints go. Unset means the cluster's default place."""
    queue: ObjectName | None = None
    """The AutoParallelQueue to draw on. Needed only where several serve the job's namespace."""
    template: dict[str, Any] = Field(default_factory=dict)
    """A pod template. The container named trainer is Autostage's; its resources are per device."""
    suspend: StrictBool = False
    """true stops the pods and frees the devices; false starts them again."""
    backoff_limit: CountOrZero = 6
    """Failed attempts that are retried before the job fails."""
    active_deadline_seconds: Count | None = None
    """The job fails when it has been active for this long."""
    ttl_seconds_after_finished: CountOrZero | None = None
    """The job is deleted this long after it completes or fails. Unset means the cluster's default."""

    @property
    def pinned_devices(self) -> int:
        """The product of the pinned degrees; every plan's device count is a multiple of it."""
        pins = self.parallelism
        return (pins.stages or 1) * (pins.replicas or 1) * (pins.tensor or 1)

    @property
    def min_devices(self) -> int:
        return -(-self.devices.min // self.pinned_devices) * self.pinned_devices

    @property
    def max_devices(self) -> int:
        return self.devices.max or self.min_devices

    @property
    def trainer(self) -> dict[str, Any]:
        """The template's trainer container, or an empty one."""
        containers = (self.template.get("spec") or {}).get("containers") or []
        return next((c for c in containers if c.get("name") == TRAINER_CONTAINER), {})


class Metadata(Contract):
    name: Annotated[str, Field(pattern=_OBJECT_NAME, max_length=MAX_NAME_LENGTH)]
    namespace: str | None = None


class AutoParallelJob(Section):
    """Trains an unmodified PyTorch model, split automatically over the free devices."""

    api_version: Literal["autostage.dev/v1alpha1"]
    kind: Literal["AutoParallelJob"]
    metadata: Metadata
    spec: JobSpec
    """What to train, and on how many devices."""
    status: dict[str, Any] | None = None
