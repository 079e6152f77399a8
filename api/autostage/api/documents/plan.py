"""How one attempt of a job runs: which ops are on which devices, and in what order."""

from collections import Counter
from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract
from autostage.api.dims import ParallelDims
from autostage.api.documents.division import Division
from autostage.api.documents.gradient_exchange import GradientExchange
from autostage.api.documents.version import JobDocument
from autostage.api.encoding.units import format_bytes
from autostage.api.resources.job import ContextExchange, DeviceType, RecomputedOps, Schedule, ShardLevel

Action = Annotated[str, Field(pattern=r"^\d+[FBIW]\d+$")]
"""Chunk, pass and micro-batch, as in `1F3`. The passes are Forward and Backward, or in place of
Backward its halves: the Input gradients and the Weight gradients."""


class PassSeconds(Contract):
    """A chunk's predicted times for one micro-batch. Ranks work out from them when to post each receive."""

    forward: float = 1
    backward: float = 2
    weight_gradients: float = 1
    """The part of `backward` that is the W pass, under a schedule that splits the backward pass."""
    output_transfer: float = 0
    gradient_transfer: float = 0


class Source(Contract):
    """An earlier chunk whose values a chunk reads, with the predicted transfer times for one micro-batch."""

    chunk: int
    output_transfer: float = 0
    gradient_transfer: float = 0


class Chunk(Contract):
    """A range of ops that one stage runs as a unit, from `start` up to but not including `stop`.

    It feeds the next chunk, unless the plan is `branched`.
    """

    stage: int
    start: int
    stop: int
    seconds: PassSeconds = PassSeconds()
    sources: list[Source] = []
    """Set only in a `branched` plan."""
    segment_starts: list[int] | None = None
    """The ops, other than its first, at which a segment starts. A segment, mostly one layer, is the unit in
    which activations are recomputed and sharded weights are gathered."""
    plain_segments: list[int] = []
    """If its stage recomputes: the first op of each segment that does not."""
    kept_ops: list[int] = []
    """The ops of the other segments that are not run a second time."""


class MemoryParts(Contract):
    """What a device's memory holds at its peak."""

    weights_bytes: int
    """With their bf16 copies and gathered forms."""
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    buffers_bytes: int
    """NCCL's buffers, and transfers that arrive early."""

    @property
    def by_name(self) -> dict[str, int]:
        return {field.removesuffix("_bytes"): size for field, size in self}

    @property
    def in_words(self) -> str:
        return ", ".join(f"{name} {format_bytes(size)}" for name, size in self.by_name.items() if size)


class Stage(Contract):
    """A pipeline stage: a group of devices that hold the same chunks."""

    nodes: list[str]
    layers: str
    """The modules it holds, for people."""
    parameters: int
    """The number of its parameters' elements, before any sharding."""
    peak_memory_bytes: int
    """Predicted peak size of the tensors on its fullest device."""
    required_memory_bytes: int | None = None
    """What must fit that device: the tensors, NCCL's buffers, and transfers that arrive as early as they
    can."""
    memory: MemoryParts | None = None
    """The parts of `required_memory_bytes`."""
    sent_bytes: int | None = None
    """What one of its ranks is predicted to send in a step. A collective counts as what a ring would send."""
    product_flops: float | None = None
    """What one of its ranks computes in products and attention in a step, with those that it recomputes."""
    recompute_seconds: float | None = None
    """The part of `compute_seconds` in which it recomputes activations."""
    busy_seconds: float
    """Predicted compute time in one step."""
    compute_seconds: float | None = None
    """`busy_seconds` without the collectives that run within its passes and its update."""
    gather_seconds: float = 0
    """Predicted wait for sharded weights, before its first pass."""
    exchange_seconds: float = 0
    """Predicted wait for its replicas' gradients, after its last pass."""
    replica_bytes_per_second: float | None = None
    """One rank's bandwidth to its other replicas, if there are any."""
    tensor_bytes_per_second: float | None = None
    """One rank's bandwidth within its tensor-parallel group, if there is one."""
    device: str = ""
    """What it runs on, for people."""
    recompute: bool = False
    recompute_rung: float = 1
    """If it recomputes, how far up the planner's ladder from nothing (0) to all (1). Its chunks list the
    ops."""
    actions: list[Action]
    """What each of its ranks does in one step, in order."""


class Pod(Contract):
    """One stage pod: ranks that share a node and a launcher."""

    node: str
    stage: int
    """Its lowest stage."""
    ranks: list[int]
    """In rising order. Under `podLayout: PerNode` they belong to several stages, and may have gaps."""
    memory_bytes: int
    """Predicted host memory of these ranks. It is requested unless the template says otherwise."""


class PlannedNode(Contract):
    """A node that holds ranks, as the planner saw it. Reports show it; training does not read it."""

    name: str
    zone: str | None = None
    switches: list[str] = []
    """The network domains that it is in, from the widest to its rack."""
    device: str = ""
    device_memory_bytes: int | None = None
    """None where ranks use the node's host memory."""
    free_devices: int = 0
    """Counted before this plan took any."""


class StageLink(Contract):
    """The link from one stage to another that reads its values, as the planner costed it."""

    sender: int
    receiver: int
    bytes_per_second: float
    """The slowest rank's bandwidth while all ranks of the stage send."""
    latency_seconds: float


class Alternative(Contract):
    """A common hand-made way to train the same job on the same free devices, for comparison."""

    name: str
    devices: int | None = None
    step_seconds: float | None = None
    """Predicted time of a step. None if it cannot run."""
    remark: str = ""
    """Its settings, or why it cannot run."""


class Plan(JobDocument):
    """The planner's result: all that ranks need to train, and its predictions of time and memory."""

    fingerprint: str
    """The fingerprint of the `Graph` that the chunks index."""
    placer: str
    device_type: DeviceType
    step_seconds: float
    """Predicted time of a step."""
    replicas: int = 1
    context: int = 1
    context_exchange: ContextExchange = "all-to-all"
    tensor: int = 1
    sequence: bool = False
    """A tensor group divides the tokens between its blocks."""
    expert: int = 1
    """This many neighbouring gradient ranks divide the experts."""
    sharded: bool = False
    shards: int | None = None
    """If `sharded`, the replicas that share one copy of the weights. None means all."""
    shard_level: ShardLevel = "optimizer"
    """What stays divided during a step, if the plan is `sharded` and runs the graph."""
    offload: bool = False
    """The optimizer's state is in host memory."""
    recompute_ops: RecomputedOps | None = None
    recompute_layers: float | None = None
    """This and the one before are the job's pins, if it has them."""
    runs_graph: bool = False
    """The ranks run the graph, even if the degrees would let them run the user's module."""
    microbatches: int
    """How many each replica takes in a step."""
    micro_batch_size: int
    """The smallest, if they differ."""
    replica_sizes: list[int] = []
    """Each replica's micro-batch size, if they differ."""
    division: Division = Division()
    """The graph's `division`, if the plan divides a batch that `training.microBatchSize` does not."""
    evaluation_batch_size: int | None = None
    """Set where the evaluation loss depends on it. Else it is `micro_batch_size`."""
    schedule: Schedule = "1f1b"
    op_order: list[int] = []
    """The `Graph`'s ops in the order in which they run; empty for the traced order. Chunks index this
    list."""
    branched: bool = False
    """The chunks form a graph and not a chain: a value goes straight from the chunk that made or last
    overwrote it to each that reads it. The first chunk, on stage 0, has the batch, and the last the loss."""
    exchange: GradientExchange = GradientExchange()
    compiled: bool = False
    """Each stage runs through `torch.compile`."""
    streams: bool = False
    """Independent ops run on several CUDA streams."""
    chunks: list[Chunk]
    stages: list[Stage]
    pods: list[Pod]
    """The first holds rank 0."""
    nodes: list[PlannedNode] = []
    links: list[StageLink] = []
    network_profile: str | None = None
    """The network profile that every pod needs in order to have the links that were costed."""
    lower_bound_seconds: float | None = None
    """A lower bound on the predicted step time of any plan on as many of the free devices."""
    measured: bool = False
    """The ops' times are from a profile of these devices, not from estimates."""
    step_flops: float | None = None
    """The model's floating-point operations in one step, without those that are recomputed."""
    peak_flops_per_second: float | None = None
    """The peak of all devices together: from GPUs' data sheets at the job's precision, or the CPU cost
    model."""
    tokens_per_sample: int | None = None
    """The length of the longest sequence, if the model reads sequences."""
    steps: int | None = None
    """The job's length. The operator leaves it out, since jobs of any length share its plans."""
    link_seconds: float | None = None
    """How much shorter a step is predicted to be if transfers took no time."""
    bottleneck: str = ""
    alternatives: list[Alternative] = []
    notes: list[str] = []

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(len(self.stages), self.replicas, self.context, self.tensor)

    @property
    def shard_ranks(self) -> int:
        """How many neighbouring gradient ranks share one copy of the weights."""
        return (self.shards or self.replicas) * self.context if self.sharded else 1

    @property
    def devices(self) -> int:
        return self.dims.devices

    @property
    def runs_module(self) -> bool:
        """Whether the ranks run the user's own module, and not its traced graph."""
        return not (self.dims.splits_model or self.division.rewritten or self.runs_graph)

    @property
    def utilisation(self) -> float | None:
        """The model's predicted FLOPs a second, as a fraction of the devices' peak."""
        if not (self.step_flops and self.peak_flops_per_second and self.step_seconds):
            return None
        return self.step_flops / self.step_seconds / self.peak_flops_per_second

    @property
    def ranks_by_node(self) -> Counter[str]:
        return Counter(pod.node for pod in self.pods for _ in pod.ranks)

    @property
    def pass_sizes(self) -> list[int]:
        """The samples of each micro-batch of a step, one replica after the other."""
        sizes = self.replica_sizes or [self.micro_batch_size] * self.replicas
        return [size for size in sizes for _ in range(self.microbatches)]

    @property
    def sizes_in_words(self) -> str:
        largest = max(self.replica_sizes, default=self.micro_batch_size)
        return f"{self.micro_batch_size} to {largest}" if self.replica_sizes else str(largest)

    def without_slots(self) -> "Plan":
        """Returns the plan on the same devices, with no aggregator and no reduction in the switches."""
        if (fallback := self.exchange.fallback) is None:
            return self
        stages = [
            stage.model_copy(update={"exchange_seconds": seconds})
            for stage, seconds in zip(self.stages, fallback.exchange_seconds, strict=True)
        ]
        longer = fallback.step_seconds - self.step_seconds
        update = {
            "exchange": fallback.exchange,
            "step_seconds": fallback.step_seconds,
            "link_seconds": self.link_seconds and max(self.link_seconds + longer, 0),
            "stages": stages,
        }
        return self.model_copy(update=update)
