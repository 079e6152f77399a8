"""The traced model as the planner sees it: ops, their costs and the legal cuts. It holds no code or
weights."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from autostage.api.base import Contract
from autostage.api.documents.division import Division
from autostage.api.documents.version import JobDocument
from autostage.api.encoding.packing import pack, unpack
from autostage.api.errors import UserError
from autostage.api.resources.job import ContextExchange

MAX_OPS = 100_000
MAX_PACKED_BYTES = 900_000  # a ConfigMap holds 1 MiB

Size = Annotated[int, Field(ge=0, le=2**62)]
Text = Annotated[str, Field(max_length=2000)]

Scaled = tuple[Size, Size]
"""An amount as (fixed, per sample): a micro-batch of b samples costs fixed + b * per sample."""


class Parameter(Contract):
    """One parameter or buffer of the model."""

    name: Text
    elements: Size
    size_bytes: Size
    shape: Annotated[list[Size], Field(max_length=64)] = []
    trainable: bool = True
    """False for frozen parameters and for buffers."""
    tensor_sharded: bool = False
    """Tensor parallelism divides it between devices."""
    stacks_experts: bool = False
    """Its first dimension counts experts, which expert parallelism divides between devices."""
    bf16_copy: bool = False
    """Ops read a bf16 copy of it, which is made once a step."""
    only_in_bf16: bool = False
    """No op reads it in any other way, so a sharded plan gathers just that copy."""


class Attention(Contract):
    """What an attention op reads, which devices that share a sample's tokens must exchange."""

    query_bytes: Scaled
    """Its output is as large."""
    key_value_bytes: Scaled
    heads: Annotated[Size, Field(ge=1)]
    key_value_heads: Annotated[Size, Field(ge=1)]


class TokenWork(Contract):
    """How an op runs when each device of a group has some of the tokens."""

    is_divided: bool = True
    """Each device does only its own tokens' part of the work."""
    gathered_bytes: Scaled = (0, 0)
    """The whole size of what the devices gather or add up for this op."""


class Op(Contract):
    """One operation of the forward pass, with its costs."""

    name: Text
    kind: Text
    """Such as `linear`. The batch's tensors are the leading ops, of kind `input`."""
    module: Text = ""
    """Path of the innermost module that ran it."""
    inputs: list[Size] = []
    """Earlier ops whose outputs it reads."""
    after: list[Size] = []
    """Earlier ops that it must follow without reading them, as when one writes memory that the other uses."""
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
    """The bytes that cross each cut between this op and its last reader, if fewer than its output's."""
    saved_bytes: Scaled = (0, 0)
    """Activations kept for the backward pass. Each is counted at one op only."""
    undivided_saved_bytes: Scaled = (0, 0)
    """The part of `saved_bytes` that each device of a tensor group keeps whole, though the op is in a
    block."""
    forward_scratch_bytes: Scaled = (0, 0)
    """The most that its forward pass allocates beside its output."""
    backward_scratch_bytes: Scaled = (0, 0)
    """The most that its backward pass allocates beside the gradients of its inputs and parameters."""
    deferred_input_bytes: Scaled | None = None
    """The input that is kept if its weight's gradient is computed later. Each is counted at one op only."""
    fp32_product: bool = False
    """It multiplies matrices in fp32, whatever the job's precision."""
    serial_traffic: bool = False
    """It moves its bytes in other kernels than those that multiply, so the two times add up."""
    needs_grad: bool = False
    """A gradient as large as the output comes back."""
    cut_after: bool = False
    """A chunk may end after this op."""
    tensor_block: Size | None = None
    """Index into `Graph.tensor_blocks`, if tensor parallelism divides this op's work."""
    in_context: TokenWork | None = None
    """Under context parallelism. None if each device runs the whole op on values that it has."""
    in_sequence: TokenWork | None = None
    """The same under sequence parallelism, for an op outside the tensor blocks."""
    attention: Attention | None = None
    """Set if context parallelism divides this op by an exchange."""
    routed_bytes: Scaled | None = None
    """The tokens that this op sends to its experts. As much comes back."""
    exchanges: Size = 0
    """How many values replicas exchange for it when samples are coupled. Its other amounts may then be for
    the whole batch."""
    exchanged_bytes: Size = 0
    """The size of those values, for the whole batch."""
    timing: Size | None = None
    """Index into each profile's timings; ops with the same kind and shapes share one."""

    @property
    def cut_bytes(self) -> Scaled:
        """What crosses a cut between this op and its last reader."""
        return self.sent_bytes or self.output_bytes


class TensorBlock(Contract):
    """An attention or MLP block. With tensor parallelism no cut falls between its first and last op."""

    reduced_bytes: Scaled
    """What is all-reduced in the forward pass."""
    returned_bytes: Scaled | None = None
    """What is all-reduced in the backward pass. None means as much as in the forward pass."""


class ShardingUnit(Contract):
    """Weights that FSDP gathers together, while a module runs."""

    path: Text
    """The module's path; empty for the whole model."""
    parameters: Annotated[list[Size], Field(max_length=MAX_OPS)]
    in_bf16: bool = False
    stays_gathered: bool = False
    """The weights stay gathered from the forward pass to the backward pass."""


class Graph(JobDocument):
    """A model's forward pass as a list of ops in the traced order.

    A plan may reorder the runs of ops between legal cuts, if it respects `Op.inputs` and `Op.after` and keeps
    the first and the last run in place.
    """

    fingerprint: Text
    """Digest of the ops and parameter shapes. Every rank traces again and checks it."""
    ops: Annotated[list[Op], Field(min_length=1, max_length=MAX_OPS)]
    parameters: Annotated[list[Parameter], Field(max_length=MAX_OPS)]
    steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    """What `training.epochs` comes to."""
    optimizer_state_factor: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """Bytes of optimizer state and moving average for each byte of trainable parameters."""
    fused_update: bool = False
    """The optimizer's step is one kernel, which needs no temporaries."""
    whole_weights_reason: Text | None = None
    """Why no weight may be divided between devices, which rules out tensor parallelism and sharding."""
    offload_reason: Text | None = None
    """Why the optimizer's state cannot be kept in host memory."""
    sharding_units: Annotated[list[ShardingUnit], Field(max_length=MAX_OPS)] = []
    """The units of a one-stage plan. A weight that none of them lists stays whole on every replica."""
    cached_bytes: Scaled = (0, 0)
    """The module's key-value cache, which lives until the forward pass ends and is in no op's
    `saved_bytes`."""
    tensor_blocks: Annotated[list[TensorBlock], Field(max_length=MAX_OPS)] = []
    tensor_limit: Annotated[int, Field(ge=1)] = 1
    """A tensor degree must divide this."""
    tokens_per_sample: Size | None = None
    """The length of the longest sequence, if the model reads sequences."""
    context_limit: Annotated[int, Field(ge=1)] = 1
    """The most devices that may share a sample's tokens."""
    context_exchanges: Annotated[list[ContextExchange], Field(max_length=2)] = []
    """The ways in which they can attend."""
    context_reason: Text | None = None
    """Why none may, or why one of those ways is missing."""
    expert_limit: Annotated[int, Field(ge=1)] = 1
    """An expert degree must divide this."""
    fused: bool = False
    """Fused ops stand for some of the model's, so every plan runs the graph and none the module."""
    min_micro_batch_size: Annotated[int, Field(ge=1)] = 1
    fixed_micro_batch_size: Annotated[int, Field(ge=1)] | None = None
    """The model bakes its batch size in, so the ops hold only for micro-batches of this size."""
    whole_reason: Text | None = None
    """Why the model must train whole, on one stage and without tensor parallelism, or None if it can be cut.

    It names the line of the user's code that is the cause.
    """
    coupling_reason: Text | None = None
    """Why a batch cannot be taken in micro-batches, unless `training.microBatchSize` asks for them."""
    sequence_reason: Text | None = None
    """Why the groups of `training.microBatchSize` must follow each other on one replica."""
    division: Division = Division()
    evaluation_batch_size: Annotated[int, Field(ge=1)] | None = None
    """Set where the evaluation loss depends on it, so that it is the same under every plan."""
    uneven_replicas: bool = False
    """The ops hold for any micro-batch size, so replicas may take different sizes."""
    compiles_safely: bool = False
    """The planner may compile the stages unasked: the image is not known to lack the tools, and the ops draw
    no random numbers and run none of the user's code. For CPUs they also have fixed shapes."""
    cuda_version: Annotated[str, Field(max_length=20)] | None = None
    """The CUDA release that the image's torch was built for, such as 13.0."""
    cuda_architectures: Annotated[list[Annotated[str, Field(max_length=20)]], Field(max_length=100)] = []
    """The GPU architectures that the image's torch has kernels for, such as `sm_90` and `compute_120`."""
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
        """Returns compressed JSON, as text that fits a ConfigMap."""
        document = self.model_dump_json(exclude_defaults=True)
        # The reader's defaults may be another release's, so the version is always written.
        header = self.model_dump_json(include={"version"})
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
