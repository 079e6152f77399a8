"""What each op keeps for the backward pass and needs while it runs, as torch's own autograd shows it.

Each distinct op runs once on meta tensors, with the kernel that its device would pick. Results are passed
on with their strides, since those decide where a later op copies and which kernel it gets.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.precision import operand_dtype
from autostage.runtime.capture.analysis.tensor_blocks import TensorParallelBlock
from autostage.runtime.capture.costs.cuda_kernels import kernel_for
from autostage.runtime.capture.costs.meta_run import MetaOperand, MetaRun, TensorMetadata, run_on_meta
from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.program import RECURRENT, arguments, kind, tensors, value
from autostage.runtime.capture.sizes import SizeValues, expression
from autostage.runtime.torch_private import is_aten_op, tree_flatten, tree_map_only, tree_unflatten

_META = torch.device("meta")
_INPUT_POSITIONS = {"linear": 0, "addmm": 1, "conv2d": 0}
"""The position of each op's input among its arguments. The weight is the next one."""
_SELECTIONS = {"index", "masked_select"}
_RECURRENT_STATES = 6
"""The tensors that each layer and time step saves: the gates, the cell and the output."""


@dataclass
class OpMemory:
    """The bytes that one op saves for the backward pass, and needs temporarily."""

    saved_bytes: int = 0
    undivided_saved_bytes: int = 0
    forward_scratch_bytes: int = 0
    backward_scratch_bytes: int = 0
    deferred_input_bytes: int | None = None


@dataclass(eq=False)
class _Storage:
    """A block of memory, which is charged only once however many ops save it."""

    size_bytes: int
    is_counted: bool = False
    is_deferred: bool = False


@dataclass(frozen=True)
class _Tensor:
    form: TensorMetadata
    storage: _Storage


class MemoryCounter:
    """Computes each op's `OpMemory` for one set of batch dimensions.

    Visit the ops in order: an activation that several ops keep is charged to the first.
    """

    def __init__(
        self,
        dataflow: Dataflow,
        blocks: Sequence[TensorParallelBlock],
        values: SizeValues,
        shape_of: Callable[[torch.Tensor], list[int]],
        on_cpu: bool,
    ) -> None:
        self._dataflow, self._program, self._values = dataflow, dataflow.program, values
        self._shape_of, self._on_cpu = shape_of, on_cpu
        self._block_of = {op: block for block in blocks for op in block.ops}
        self._results: dict[fx.Node, Any] = {}
        self._outcomes: dict[str, MetaRun | None] = {}
        self._cached: list[_Storage] = []

    @property
    def cached_bytes(self) -> int:
        """The bytes that only a key-value cache holds, in the ops visited so far.

        Such a cache is recognised as a `cat` onto an empty tensor.
        """
        return sum(storage.size_bytes for storage in self._cached if not storage.is_counted)

    def memory(self, op: fx.Node) -> OpMemory:
        if op.target is operator.getitem and (whole := self._results.get(op.args[0])):  # type: ignore[arg-type]
            self._results[op] = whole[op.args[1]]
            return OpMemory()
        if op.op == "placeholder" or not (found := self._run(op)):
            return self._estimate(op)
        outcome, sources, operands = found
        storages = [tensor.storage for tensor in operands] + list(map(_Storage, outcome.new_bytes))
        results = [result and _Tensor(result[0], storages[result[1]]) for result in outcome.results]
        self._results[op] = tree_unflatten(results, outcome.structure)
        if kind(op) == "cat" and 0 in operands[0].form.shape:
            self._cached.append(self._results[op].storage)
        memory = OpMemory(0, 0, outcome.forward_scratch_bytes, outcome.backward_scratch_bytes)
        for number in outcome.saved:
            operand = outcome.casts.get(number, number)
            source = sources[operand] if operand < len(sources) else self._mask_behind(op, storages[number])
            self._keep(memory, op, storages[number], source)
        if (source := self._deferred_input(op)) is not None:
            at = sources.index(source)
            kept = storages[next((cast for cast, of in outcome.casts.items() if of == at), at)]
            memory.deferred_input_bytes, kept.is_deferred = kept.size_bytes * (not kept.is_deferred), True
        return memory

    def _mask_behind(self, op: fx.Node, storage: _Storage) -> fx.Node | None:
        """Returns the attention mask that `storage` is a numeric copy of, if any. All heads share it."""
        mask = arguments(op).get("attn_mask")
        if mask is None:
            return None
        return (
            mask
            if storage.size_bytes == math.prod(self._shape_of(value(mask))) * value(op).itemsize
            else None
        )

    def _deferred_input(self, op: fx.Node) -> fx.Node | None:
        """Returns the input that is kept if a pipeline defers this op's weight gradient."""
        if kind(op) not in _INPUT_POSITIONS or op not in self._dataflow.needs_grad:
            return None
        source, weight = op.args[_INPUT_POSITIONS[kind(op)] :][:2]
        assert isinstance(source, fx.Node)
        written = any(self._dataflow.is_written_from(node, self._program.index[op]) for node in (op, source))
        learn = weight in self._program.trainable and source in self._dataflow.needs_grad
        return source if learn and not written else None

    def _keep(self, memory: OpMemory, op: fx.Node, storage: _Storage, source: fx.Node | None) -> None:
        """Charges a saved storage to the op, once.

        `source` is the operand that it belongs to or was cast from.
        """
        size_bytes, storage.is_counted = storage.size_bytes * (not storage.is_counted), True
        memory.saved_bytes += size_bytes
        block = self._block_of.get(op)
        if block and op in block.heads and not source:  # It keeps its input's gradient.
            hidden = value(op.args[0])
            whole_bytes = math.prod(self._shape_of(hidden)) * arguments(op)["dtype"].itemsize
            memory.undivided_saved_bytes = min(whole_bytes, memory.saved_bytes)
        elif block and source and source not in block.values and source not in block.weights:
            memory.undivided_saved_bytes += size_bytes

    def _run(self, op: fx.Node) -> tuple[MetaRun, list[fx.Node], list[_Tensor]] | None:
        """Runs the op on meta tensors.

        Returns None for the user's own functions, for recurrent layers, and where a size depends on the data.
        """
        if not (is_aten_op(op.target) or traits_of(op.target)) or kind(op) in RECURRENT or not tensors(op):
            return None
        sizes, sources = self._program.sizes, [node for node in op.all_input_nodes if tensors(node)]
        numbers = {
            node: sizes.evaluate(sizes.expressions[node], self._values)
            for node in op.all_input_nodes
            if node in sizes.expressions
        }
        given = [self._read(op, source) for source in sources]
        if len(numbers) + len(sources) < len(op.all_input_nodes) or not all(
            isinstance(tensor, _Tensor) for tensor in given
        ):
            return None

        def filled(operands: Sequence[Any]) -> Any:
            both = fx.node.map_arg(
                (op.args, op.kwargs), (numbers | dict(zip(sources, operands, strict=True))).get
            )
            return fx.node.map_aggregate(both, lambda a: _META if isinstance(a, torch.device) else a)

        def call(operands: list[torch.Tensor]) -> Any:
            args, kwargs = filled(operands)
            return kernel_for(op.target, self._on_cpu)(*args, **kwargs)

        operands = list(map(partial(self._operand, op), sources, given))
        key = repr((op.target, filled(operands), [tensor.dtype for tensor in tensors(op)]))
        if key not in self._outcomes:
            self._outcomes[key] = self._try(op, call, operands)
        outcome = self._outcomes[key]
        return (outcome, sources, given) if outcome else None

    def _try(self, op: fx.Node, call: Callable[..., Any], operands: list[MetaOperand]) -> MetaRun | None:
        """Runs the op with its operands' dtypes, or else cast to the traced result's, as by autocast."""
        traced = tensors(op)[0].dtype
        widened = [replace(o, read_as=traced) if o.read_as.is_floating_point else o for o in operands]
        for tried in [operands, widened][: 1 + traced.is_floating_point]:
            try:
                # A library's own backward function may read values.
                outcome = run_on_meta(call, tried, back=getattr(op.target, "namespace", "aten") == "aten")
            except Exception:
                continue
            if next(filter(None, outcome.results))[0].dtype == traced:
                return outcome
        return None

    def _operand(self, op: fx.Node, source: fx.Node, tensor: _Tensor) -> MetaOperand:
        learns = op in self._dataflow.needs_grad and source in self._dataflow.needs_grad
        return MetaOperand(tensor.form, operand_dtype(op, source), learns, source in written_inputs(op))

    def _read(self, op: fx.Node, source: fx.Node) -> Any:
        """Returns an operand's metadata.

        Weights, their bf16 copies and constants count as 0 bytes here, since they are counted elsewhere.
        """
        if source in self._results:
            return self._results[source]
        form = self._as_traced(value(source)).form
        if self._dataflow.reads_copy(op, source):
            form = replace(form, dtype=torch.bfloat16)
        return _Tensor(form, _Storage(0))

    def _as_traced(self, traced: torch.Tensor) -> _Tensor:
        sizes, dense = self._program.sizes, torch.empty(self._shape_of(traced), device=_META)
        stride = dense.stride()
        if traced.layout == torch.strided and all(map(sizes.is_known, (*traced.shape, *traced.stride()))):
            stride = tuple(sizes.evaluate(expression(step), self._values) for step in traced.stride())
        form = TensorMetadata(tuple(dense.shape), stride, traced.dtype)
        return _Tensor(form, _Storage(form.empty().untyped_storage().nbytes()))

    def _estimate(self, op: fx.Node) -> OpMemory:
        """Estimates an op that cannot run on meta tensors, by assuming that it saves its operands."""
        memory, sources = OpMemory(), [node for node in op.all_input_nodes if node in self._results]
        self._results[op] = tree_map_only(torch.Tensor, self._as_traced, value(op))
        if sources and getattr(op.target, "is_view", False) and isinstance(self._results[op], _Tensor):
            self._results[op] = replace(self._results[op], storage=self._results[sources[0]].storage)
        elif op in self._dataflow.needs_grad:
            for source in sources[kind(op) in _SELECTIONS :]:
                for tensor in tree_flatten(self._results[source])[0]:
                    if isinstance(tensor, _Tensor):
                        self._keep(memory, op, tensor.storage, source)
            if kind(op) in RECURRENT:
                layer_bytes = self._results[op][0].storage.size_bytes
                memory.saved_bytes += layer_bytes * _RECURRENT_STATES * arguments(op)["num_layers"]
        return memory
