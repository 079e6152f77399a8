"""Makes a runnable function of some of a program's ops."""

import copy
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import fx, nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import RECURRENT, USER_CODE, kind, source_of, tensors
from autostage.runtime.capture.regions import within_regions
from autostage.runtime.capture.sizes import SizeValues
from autostage.runtime.compile.subgraphs import FragmentGraph, Speedup
from autostage.runtime.cuda.rank_device import RankDeviceMode
from autostage.runtime.parallel.chunks.weight_copies import copy_key
from autostage.runtime.user_code.frames import is_user_file, summary

Rewrite = Callable[[fx.Node, fx.Node], fx.Node]
"""(traced op, its copy) -> the node whose value stands for the op. It may change the copy."""
_SIZE = "size"


@runtime_checkable
class OperandRewrite(Protocol):
    """A `Rewrite` that also changes what an op reads, before any rewrite sees the op."""

    def operand(self, op: fx.Node, source: fx.Node, local: fx.Node) -> fx.Node:
        """Returns the node that the op reads in place of `local`, which has the value of `source`."""


def size_node(graph: fx.Graph, size_at: Callable[[SizeValues], Any]) -> fx.Node:
    """Adds an argument to a fragment's graph. Its value is worked out from the micro-batch's sizes."""
    earlier = graph.find_nodes(op="placeholder", sort=True)
    with graph.inserting_after(earlier[-1]) if earlier else graph.inserting_before(None):
        node = graph.placeholder(f"size_after_{len(graph.nodes)}")
    node.meta[_SIZE] = size_at
    return node


def calling(method: Callable[..., Any], first: fx.Node, *args: Any) -> fx.Node:
    """Adds a call of a bound method, which fx takes only as a plain function."""

    def call(*given: Any) -> Any:
        return method(*given)

    call.__name__ = call.__qualname__ = method.__name__
    return first.graph.call_function(call, (first, *args))


class Fragment:
    """A list of traced ops as a function: a whole chunk, or one of its recomputed segments.

    Weights are arguments, not attributes, since each step may bring new copies of them.
    """

    def __init__(
        self,
        dataflow: Dataflow,
        ops: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        device: torch.device,
        rewrites: Sequence[Rewrite] = (),
        speedup: Speedup | None = None,
    ) -> None:
        """The `speedup` is for training. A pass without gradients runs the ops as they are."""
        program = dataflow.program
        read = dict.fromkeys([*(source for op in ops for source in op.all_input_nodes), *outputs])
        copied_reads = {(op, n) for op in ops for n in op.all_input_nodes if dataflow.reads_copy(op, n)}
        plain_reads = {n for op in ops for n in op.all_input_nodes if (op, n) not in copied_reads}
        state = [node for node in read if node in program.state and (node in plain_reads or node in outputs)]
        rounded = [
            node
            for node in read
            if node in program.state and any((u, node) in copied_reads for u in node.users)
        ]
        constants = [node for node in read if node in program.constants]
        sizes = [node for node in read if node in program.sizes.expressions]
        self.state_names = [program.state[node] for node in state]
        self.copied_names = [program.state[node] for node in rounded]
        """The weights that it reads in bf16. Where the state has no copy, autocast makes one."""
        self._constants = [_on_device(program.constants[node], device) for node in constants]
        self._expressions = [program.sizes.expressions[node] for node in sizes]
        self._evaluate = program.sizes.evaluate

        graph = fx.Graph()
        in_bf16 = {node: graph.placeholder(f"{node.name}_bf16") for node in rounded}
        copies = {node: graph.placeholder(node.name) for node in (*state, *constants, *sizes, *inputs)}
        origins = {copied: node for node, copied in (*in_bf16.items(), *copies.items())}
        written = {dataflow.aliases.group(target) for op in ops for target in written_inputs(op)}
        for node in inputs:
            if dataflow.aliases.group(node) in written:  # A received tensor is a leaf, which autograd guards.
                copies[node] = graph.call_function(torch.clone, (copies[node],))
        self._ops: dict[str, fx.Node] = {}
        converting: list[Any] = [rewrite for rewrite in rewrites if isinstance(rewrite, OperandRewrite)]
        for op in ops:
            operands = {n: (in_bf16 if (op, n) in copied_reads else copies)[n] for n in op.all_input_nodes}
            for node in _rewritten_before_backward(dataflow, op):
                operands[node] = graph.call_function(torch.clone, (operands[node],))
            for each in converting:
                operands = {node: each.operand(op, node, local) for node, local in operands.items()}
            copied = graph.node_copy(op, operands.__getitem__)
            copied.meta = {}
            _move(copied, device)
            self._ops[copied.name] = origins[copied] = op
            copies[op] = copied
            for rewrite in rewrites:
                if (replacement := rewrite(op, copied)) is not copied:
                    copies[op] = replacement
            if device.type == "cuda":
                _adapt_to_cuda(op, copied, device)
            if "regions" in op.meta and callable(copied.target):
                copied.target = within_regions(op, copied.target, device)
        graph.output(tuple(copies[node] for node in outputs))
        self._added_sizes = [node.meta[_SIZE] for node in graph.nodes if _SIZE in node.meta]
        self._forward = fx.GraphModule(nn.Module(), graph).forward
        self._training_forward = (
            speedup(FragmentGraph(graph, origins, dataflow)) if speedup else self._forward
        )

    def __call__(
        self, state: Mapping[str, torch.Tensor], values: SizeValues, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        sizes = [self._evaluate(size, values) for size in self._expressions]
        forward = self._training_forward if torch.is_grad_enabled() else self._forward
        weights = [state.get(copy_key(name), state[name]) for name in self.copied_names]
        weights += [state[name] for name in self.state_names]
        added = [size_at(values) for size_at in self._added_sizes]
        try:
            return forward(*weights, *self._constants, *sizes, *inputs, *added)
        except (RuntimeError, IndexError, ValueError) as error:
            raise self._blamed(error) from error

    def _blamed(self, error: Exception) -> Exception:
        """Names the user's line that the failed op came from, which the generated code's traceback lacks."""
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.line for frame in frames if "<eval_with_key>" in frame.filename), None)
        op = self._ops.get((line or "").partition(" = ")[0])
        if (
            op is None
            or isinstance(error, torch.OutOfMemoryError)
            or any(is_user_file(f.filename) for f in frames)
        ):
            return error
        return UserError(f"the forward pass failed{source_of(op)}: {summary(error)}", "UserCodeError")


def _rewritten_before_backward(dataflow: Dataflow, op: fx.Node) -> list[fx.Node]:
    """The buffers that autograd may save here, and that a pipeline's next forward pass changes."""
    program, group = dataflow.program, dataflow.aliases.group
    if op not in dataflow.needs_grad:
        return []
    written = (
        n for n in op.all_input_nodes if group(n) in dataflow.last_write and n not in written_inputs(op)
    )
    return [
        node
        for node in written
        if group(node) is not group(op)
        and any(n in program.state and n not in program.trainable for n in dataflow.members[group(node)])
    ]


def _adapt_to_cuda(op: fx.Node, copied: fx.Node, device: torch.device) -> None:
    target = copied.target
    assert callable(target)

    def on_own_device(*args: Any) -> Any:
        with own_device:
            return target(*args)

    def with_traced_dtypes(*args: Any, **kwargs: Any) -> Any:
        """Under autocast, cuDNN chooses dtypes of its own."""
        return tuple(result.to(dtype) for result, dtype in zip(target(*args, **kwargs), dtypes, strict=True))

    if kind(op) in USER_CODE:
        own_device, copied.target = RankDeviceMode(device), on_own_device
    elif kind(op) in RECURRENT:
        dtypes, copied.target = [tensor.dtype for tensor in tensors(op)], with_traced_dtypes


def _on_device(constant: Any, device: torch.device) -> Any:
    if not isinstance(constant, fx.GraphModule):
        return constant.to(device)
    if device.type == "cpu":
        return constant
    moved = fx.GraphModule(constant, copy.deepcopy(constant.graph))
    for name, child in list(moved.named_children()):
        setattr(moved, name, _on_device(child, device))
    for node in moved.graph.nodes:
        _move(node, device)
    moved.recompile()
    return moved


def _move(node: fx.Node, device: torch.device) -> None:
    """Replaces the CPU, which the trace wrote into factory calls and casts, with `device`."""

    def moved(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) and argument.type == "cpu" else argument

    node.args = tuple(map(moved, node.args))
    node.kwargs = {key: moved(argument) for key, argument in node.kwargs.items()}
