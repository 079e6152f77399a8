"""The AutoParallelJob resource. The CRD, the field reference and the CLI's validation come from these models.

To add a field, declare it here with a docstring, which users will read, and run `make crds`. A condition on
several fields goes into `rules.py`. The planner and the ranks get the field with the rest of `JobSpec`. If
the planner ignores it, list it in the operator's `planning/request_spec.py`, so that jobs share cached plans.
It cannot be edited on an applied job, unless you list it in `codegen.crd.MUTABLE_FIELDS`.

Give a new field the default None. The API server writes any other default into running jobs, and the previous
release's operator, which is still running during an upgrade, would refuse the unknown field.
"""

from typing import Annotated, Any, Literal, Self, get_args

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
MAX_COUNT = 2**31 - 1
_OBJECT_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
_DOTTED_NAME = r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*"

DeviceType = Literal["gpu", "cpu"]
Precision = Literal["fp32", "bf16"]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]
ContextExchange = Literal["all-to-all", "ring"]
ShardLevel = Literal["optimizer", "gradients", "weights"]
RecomputedOps = Literal["elementwise", "non-attention", "all"]
PodLayout = Literal["Auto", "PerStage", "PerNode"]
ExchangePin = Literal["auto", "ring", "hierarchical", "aggregator"]
Compression = Literal["none", "bf16", "powersgd"]
OnChange = Literal["Refuse", "Resume", "Restart"]
TrackerName = Literal["tensorboard", "wandb", "mlflow"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
SPLIT_BACKWARD_SCHEDULES: tuple[Schedule, ...] = ("zero-bubble",)
"""The schedules that compute input gradients and weight gradients in separate passes, without DDP."""
SHARDABLE_SCHEDULES: tuple[Schedule, ...] = ("gpipe", "1f1b")
"""The schedules that the runtime can run with sharded weights."""


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so the API server takes 1e3 for 1000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT), BeforeValidator(_whole)]
CountOrZero = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT), BeforeValidator(_whole)]
Degree = Annotated[int, Field(strict=True, ge=1, le=MAX_DEVICES), BeforeValidator(_whole)]
ObjectName = Annotated[str, Field(pattern=_OBJECT_NAME, max_length=253)]


class Section(Contract):
    """A part of a manifest, read as the API server reads it: null is unset, and an unknown key an error."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Code(Section):
    """A job's `spec.code`: where its Python files come from."""

    config_map: ObjectName
    """A ConfigMap in the job's namespace. Its files can be imported and are the working directory."""


class KeepBest(Section):
    """A job's `spec.training.keepBest`: which evaluation counts as the best."""

    metric: Annotated[str, Field(min_length=1, max_length=100)] = "eval_loss"
    """A value of the evaluation, by its name in metrics.jsonl, such as eval_loss or eval_accuracy."""
    mode: Literal["min", "max"] | None = None
    """Whether less or more is better. Unset means min for a name that ends in loss; any other needs it."""
    patience: Count | None = None
    """Training stops after this many evaluations in a row that are no better. Unset never stops early."""


class TrainingSettings(Section):
    """A job's `spec.training`: what is computed, whatever the plan."""

    steps: Count | None = None
    """Number of optimizer steps. Set this or epochs."""
    epochs: Annotated[float, Field(strict=True, gt=0, le=1e9)] | None = None
    """Number of passes over the data set, rounded up to a whole step. It may be a fraction."""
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
    gradient_compression: Compression = "none"
    """bf16 rounds the gradients that replicas exchange, and powersgd sends a low-rank approximation. Both
    change the result."""
    compression_rank: Annotated[int, Field(strict=True, ge=1, le=1024), BeforeValidator(_whole)] | None = None
    """The rank of powersgd's approximation; unset means 4. Higher is closer, and sends more."""
    compile: StrictBool | None = None
    """true runs every stage through torch.compile, and false none. Unset compiles where the time saved
    should exceed the time to compile."""
    fuse: StrictBool | None = None
    """true runs the output head with its loss, norms and experts as fused ops, and false never does. Unset
    fuses them in a model that is large enough to gain."""
    max_grad_norm: Annotated[float, Field(strict=True, gt=0)] | None = None
    """Clip gradients to this L2 norm over the whole model. Unset means no clipping."""
    checkpoint_every_steps: Count | None = None
    """Steps between checkpoints; unset means every 10 minutes. One is also saved at the end and on
    SIGTERM."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    eval_every_steps: Count | None = None
    """Steps between passes over eval_dataset. One always follows the last step. If unset, one also follows
    each epoch of a job with epochs or keepBest."""
    keep_best: KeepBest | None = None
    """Keeps the checkpoint of the best evaluation, and writes its model to model-best/."""
    ema_decay: Annotated[float, Field(strict=True, gt=0, lt=1)] | None = None
    """Keeps an exponential moving average of the weights with this decay, and writes it to model-ema/."""
    log_to: Annotated[list[TrackerName], Field(max_length=3)] | None = None
    """Experiment trackers that get every step's metrics: tensorboard, wandb or mlflow."""
    loader_workers: Annotated[int, Field(strict=True, ge=0, le=256), BeforeValidator(_whole)] = 0
    """DataLoader workers for each rank that reads data. With 0, a GPU rank has one and a CPU rank none."""
    peer_timeout_seconds: Count = 600
    """How long a rank waits for another before the attempt fails, naming the rank that is stuck."""
    stall_timeout_seconds: Count | None = None
    """The attempt fails if training makes no progress for this long. Unset means 30 minutes, or more for
    slow steps."""

    @property
    def last_step(self) -> int:
        """`steps`, once the runtime has loaded the data set and worked it out from `epochs`."""
        assert self.steps
        return self.steps

    def for_trial(self, steps: int) -> Self:
        """Returns the settings of a short run that evaluates nothing, and whose result nobody keeps."""
        unset = ("epochs", "checkpoint_every_steps", "eval_every_steps", "keep_best", "log_to")
        return self.model_copy(update={"steps": steps} | dict.fromkeys(unset))


class Devices(Section):
    """A job's `spec.devices`: the kind of device, and how many it may have."""

    type: DeviceType = "gpu"
    """gpu, or cpu, where a device is one process with its share of the cores."""
    min: Degree = 1
    """Fewest devices to train on."""
    max: Degree | None = None
    """Most devices to train on. Defaults to the fewest that min and the parallelism pins allow."""


class Parallelism(Section):
    """A job's `spec.parallelism`: pins, which are choices that the user makes in the planner's place."""

    stages: Degree | None = None
    """Pipeline stages: groups of devices that each hold a part of the model."""
    replicas: Degree | None = None
    """Data-parallel copies of each stage."""
    tensor: Degree | None = None
    """Devices that share each attention and MLP block."""
    sequence: StrictBool | None = None
    """true also divides the tokens among a tensor group, between the blocks."""
    context: Degree | None = None
    """Devices that share each sample's tokens."""
    context_exchange: ContextExchange | None = None
    """How they attend: all-to-all gives each device some heads, and ring passes keys and values around."""
    expert: Degree | None = None
    """Devices, among the replicas and their context groups, that divide the experts."""
    microbatches: Degree | None = None
    """Forward passes of each replica in one step."""
    schedule: Schedule | None = None
    """Order of forward and backward passes in a pipeline."""
    sharded: StrictBool | None = None
    """true spreads weights and optimizer state over the replicas (FSDP); false copies them (DDP)."""
    shards: Degree | None = None
    """Replicas that share one copy of the weights. sharded: true without it means all of them."""
    shard_level: ShardLevel | None = None
    """What stays divided during a step: optimizer is only the optimizer's state, gradients adds those, and
    weights gathers each layer for each pass."""
    offload: StrictBool | None = None
    """true keeps the optimizer's state in host memory. Unset does so only if nothing else fits."""
    recompute: StrictBool | None = None
    """true recomputes activations in the backward pass on every stage; false does so on none."""
    recompute_ops: RecomputedOps | None = None
    """Which ops of a layer are recomputed: the elementwise ones, all but attention, or all."""
    recompute_layers: Annotated[float, Field(strict=True, gt=0, le=1)] | None = None
    """The fraction of the layers in which they are."""
    gradient_exchange: ExchangePin = "auto"
    """How replicas add up gradients: ring is a plain all-reduce, hierarchical goes by node and rack, and
    aggregator through aggregator pods. auto lets the planner choose."""
    bucket_mib: Annotated[int, Field(strict=True, ge=1, le=4096), BeforeValidator(_whole)] | None = None
    """Replicas exchange gradients in buckets of this size."""
    streams: StrictBool = False
    """true runs independent ops of a stage on several CUDA streams, as CUDA graphs where shapes allow."""
    pod_layout: PodLayout = "Auto"
    """PerStage gives each stage on a node its own pod, and PerNode gives them one together. Auto takes
    PerNode where that is 5% faster."""
    placer: Literal["auto", "dp", "learned"] = "auto"
    """The search that assigns ops to stages. dp cuts a chain of ops by dynamic programming, learned may
    also place branches side by side and return to a stage, and auto takes the faster plan."""


class Output(Section):
    """A job's `spec.output`: where its model, metrics and checkpoints go."""

    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim in the job's namespace; unset means the cluster's default. ReadWriteOnce
    confines the job to one node."""
    path: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """Folder inside the claim; unset means the job's name. On the default claim it is under the namespace."""
    on_change: OnChange | None = None
    """What to do if the folder holds another run: Resume continues from it, and Restart moves it aside.
    Unset means Refuse."""
    discard: StrictBool | None = None
    """true keeps nothing: no model and no checkpoints, so the job is never resized or evicted."""


class JobSpec(Section):
    """The `spec` of an AutoParallelJob."""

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
    """Pins: choices that you make in the planner's place. It chooses whatever is unset."""
    output: Output | None = None
    """Where the model, metrics and checkpoints go. Unset means the cluster's default place."""
    queue: ObjectName | None = None
    """The AutoParallelQueue whose quota the job uses. Needed only where several serve its namespace."""
    template: dict[str, Any] = Field(default_factory=dict)
    """A pod template. Training runs in the container named trainer, whose resources are per device."""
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
        """The product of the pinned degrees; every plan's device count is a multiple of it.

        Open replicas must still be enough for the pinned shards and experts.
        """
        pins, context = self.parallelism, self.parallelism.context or 1
        gradient_ranks = (
            pins.replicas * context if pins.replicas else max((pins.shards or 1) * context, pins.expert or 1)
        )
        return (pins.stages or 1) * gradient_ranks * (pins.tensor or 1)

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
    """A job's `metadata`."""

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
