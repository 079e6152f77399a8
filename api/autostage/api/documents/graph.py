"""What the tracer tells the planner about a model. It holds no code and no weights."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from autostage.api.base import Contract, Versioned
from autostage.api.documents.division import Division
from autostage.api.encoding.packing import pack, unpack
from autostage.api.errors import UserError

MAX_OPS = 100_000
MAX_PACKED_BYTES = 900_000  # a ConfigMap holds 1 MiB

Size = Annotated[int, Field(ge=0, le=2**62)]
Text = Annotated[str, Field(max_length=2000)]

Scaled = tuple[Size, Size]
"""An amount as (fixed, per sample): a micro-batch of b samples costs fixed + b * per sample."""


class Parameter(Contract):
    name: Text
    elements: Size
    size_bytes: Size
    shape: Annotated[list[Size], Field(max_length=64)] = []
    trainable: bool = True
    """False for frozen parameters and for buffers."""
    tensor_sharded: bool = False
    """Tensor parallelism divides it between devices."""
    bf16_copy: bool = False
    """Ops read a bf16 copy of it, which is made once in a step."""
    only_in_bf16: bool = False
    """No op reads it in any other way, so a sharded plan gathers just that copy."""


class Op(Contract):
    """One node of the forward graph. Ops are listed in the order in which they run."""

    name: Text
    kind: Text
    """Such as `linear`. The batch's tensors are the leading ops, of kind `input`."""
    module: Text = ""
    """Path of the innermost module that ran it."""
    inputs: list[Size] = []
    """Earlier ops whose outputs it reads."""
    after: list[Size] = []
    """Earlier ops that it must follow without reading them, as when both touch memory that is written."""
    overwrites: list[Size] = []
    """Earlier ops whose outputs it changes in place, and that later ops still read."""
    parameters: list[Size] = []
    """Indices into `Graph.parameters`. One that several ops read is tied."""
    flops: Scaled = (0, 0)
    bytes_moved: Scaled = (0, 0)
    """Memory traffic of the forward pass; zero for a view."""
    backward_flops: Scaled = (0, 0)
    backward_bytes_moved: Scaled = (0, 0)
    output_bytes: Scaled = (0, 0)
    sent_bytes: Scaled | None = None
    """What crosses each cut between this op and its last reader, where that is less than its output."""
    saved_bytes: Scaled = (0, 0)
    """Activations kept for the backward pass. Each is counted at one op only."""
    undivided_saved_bytes: Scaled = (0, 0)
    """The part of them that every device of a tensor group keeps whole, though the op is in a block."""
    forward_scratch_bytes: Scaled = (0, 0)
    """The most that its forward pass allocates beside its output."""
    backward_scratch_bytes: Scaled = (0, 0)
    """The most that its backward pass allocates beside the gradients of its inputs and parameters."""
    deferred_input_bytes: Scaled | None = None
    """If its weight's gradient can be computed apart, the input that is kept for that. Each counts once."""
    fp32_product: bool = False
    """It multiplies matrices in fp32, whatever the job's precision."""
    needs_grad: bool = False
    """A gradient as large as the output comes back."""
    cut_after: bool = False
    """A chunk may end after this op."""
    tensor_block: Size | None = None
    """Index into `Graph.tensor_blocks`, if tensor parallelism divides this op's work."""
    exchanges: Size = 0
    """How many values coupled replicas exchange for it. Its other amounts may be for the whole batch."""
    exchanged_bytes: Size = 0
    """Of those values, for the whole batch."""
    timing: Size | None = None
    """Index into each profile's timings; ops with the same kind and shapes share one."""

    @property
    def cut_bytes(self) -> Scaled:
        return self.sent_bytes or self.output_bytes


class TensorBlock(Contract):
    """An attention or MLP block. With tensor parallelism no cut falls between its first and last op."""

    reduced_bytes: Scaled
    """All-reduced in the forward pass."""
    returned_bytes: Scaled | None = None
    """All-reduced in the backward pass, if that is another amount."""


class ShardingUnit(Contract):
    """Weights that FSDP gathers together, while a module runs."""

    path: Text
    """Of the module; empty for the whole model."""
    parameters: Annotated[list[Size], Field(max_length=MAX_OPS)]
    in_bf16: bool = False
    stays_gathered: bool = False
    """From the forward pass to the backward pass."""


class Graph(Versioned):
    fingerprint: Text
    """Digest of the ops and parameter shapes. Every rank traces again and checks it."""
    plan_versions: Annotated[list[int], Field(max_length=100)] = [1]
    """The `Plan` formats that the tracer's release can run."""
    ops: Annotated[list[Op], Field(min_length=1, max_length=MAX_OPS)]
    parameters: Annotated[list[Parameter], Field(max_length=MAX_OPS)]
    optimizer_state_factor: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """Bytes of optimizer state for each byte of trainable parameters."""
    fused_update: bool = False
    """The optimizer's step is one kernel, which needs no temporaries."""
    whole_weights_reason: Text | None = None
    """Why no weight may be divided between devices, which rules out tensor parallelism and sharding."""
    sharding_units: Annotated[list[ShardingUnit], Field(max_length=MAX_OPS)] = []
    """For a plan of one stage. A weight that none of them lists stays whole on every replica."""
    cached_bytes: Scaled = (0, 0)
    """What the module's key-value cache holds until its forward pass ends, and no op saves."""
    tensor_blocks: Annotated[list[TensorBlock], Field(max_length=MAX_OPS)] = []
    tensor_limit: Annotated[int, Field(ge=1)] = 1
    """A tensor degree must divide this."""
    min_micro_batch_size: Annotated[int, Field(ge=1)] = 1
    fixed_micro_batch_size: Annotated[int, Field(ge=1)] | None = None
    """The model bakes its batch size in, so the ops hold only for micro-batches of this size."""
    whole_reason: Text | None = None
    """Why the model cannot be split, with the user's line. It then trains on one stage, tensor 1."""
    coupling_reason: Text | None = None
    """Why a batch cannot be taken in micro-batches, unless `training.microBatchSize` asks for them."""
    sequence_reason: Text | None = None
    """Why the groups of `training.microBatchSize` must follow each other on one replica."""
    division: Division = Division()
    evaluation_batch_size: Annotated[int, Field(ge=1)] | None = None
    """Set where the evaluation loss depends on it, so that it is the same under every plan."""
    reorderable: bool = False
    """`Op.after` is complete, and the tracer's release follows `Plan.op_order`. The runs of ops between
    legal cuts may then come in any order that keeps `inputs`, `after`, and the first and last run."""
    uneven_replicas: bool = False
    """The tracer's release follows `Plan.replica_sizes`, and the ops hold for any micro-batch size."""
    branches: bool = False
    """`Op.overwrites` is complete, and the tracer's release runs plans that are `branched`."""
    exchanges: bool = False
    """The tracer's release follows `Plan.exchange`, and can be an aggregator."""
    compiles_safely: bool = False
    """The tracer's release follows `Plan.compiled`, and its image has the tools. The ops have fixed shapes,
    draw no random numbers and run none of the user's code, so the planner may compile them unasked."""
    cuda_version: Annotated[str, Field(max_length=20)] | None = None
    """The CUDA release that the image's torch was built for, such as 13.0."""
    cuda_architectures: Annotated[list[Annotated[str, Field(max_length=20)]], Field(max_length=100)] = []
    """What the image's torch has kernels for, such as `sm_90` and `compute_120`."""
    notes: Annotated[list[Text], Field(max_length=100)] = []

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        for index, op in enumerate(self.ops):
            if any(source >= index for source in op.inputs):
                raise ValueError(f"op {index} reads an op that does not come before it")
            if any(source >= index for source in op.after):
                raise ValueError(f"op {index} follows an op that does not come before it")
            if any(source >= index for source in op.overwrites):
                raise ValueError(f"op {index} overwrites an op that does not come before it")
            if any(parameter >= len(self.parameters) for parameter in op.parameters):
                raise ValueError(f"op {index} reads a parameter that does not exist")
            if op.tensor_block is not None and op.tensor_block >= len(self.tensor_blocks):
                raise ValueError(f"op {index} is in a tensor block that does not exist")
        if any(index >= len(self.parameters) for unit in self.sharding_units for index in unit.parameters):
            raise ValueError("a sharding unit has a parameter that does not exist")
        return self

    def pack(self) -> str:
        """Compressed JSON, as text that fits a ConfigMap."""
        document = self.model_dump_json(exclude_defaults=True)
        # The reader's defaults may be another release's, so these two are always spelt out.
        header = self.model_dump_json(include={"version", "plan_versions"})
        packed = pack(f"{header[:-1]},{document[1:]}")
        if len(packed) > MAX_PACKED_BYTES:
            raise UserError(
                f"the graph of {len(self.ops):,} ops packs to {len(packed):,} bytes, over the limit of "
                f"{MAX_PACKED_BYTES:,}; a long Python loop in forward is the usual cause",
                "GraphTooLarge",
            )
        return packed

    @classmethod
    def unpack(cls, packed: str) -> "Graph":
        """The inverse of `pack`, for text that a tenant may have written."""
        try:
            return cls.from_json(unpack(packed))
        except (ValueError, RecursionError) as error:
            raise UserError(f"the traced graph cannot be read: {error!s:.500}", "InvalidGraph") from error
