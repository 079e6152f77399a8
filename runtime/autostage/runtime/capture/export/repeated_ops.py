"""Makes the trace of a deep model cheap, by working out each kind of op only once.

Export spends most of its time on the symbolic shape of each op's result and on the text of its stack, and
a model's layers repeat both. All of the model's Python still runs, and each op gets a node and a tensor of
its own. So nothing has to be proved about a layer that reads its index, keeps a cache or has hooks: only
answers that follow from an op's operands are reused.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, track_tensor_tree
from torch.fx.experimental.sym_node import SymNode

from autostage.runtime import torch_private_export as private
from autostage.runtime.capture.export.fake_results import (
    FakeResults,
    call_signature,
    is_reusable,
    operands_of,
)
from autostage.runtime.torch_private import version_of

_ARITHMETIC = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")


@contextmanager
def reusing_repeated_ops() -> Iterator[None]:
    """Enter it inside the trace, directly around the pass."""
    tracing, fake_mode = get_proxy_mode(), private.active_fake_mode()
    assert tracing and fake_mode
    kernels = FakeResults(fake_mode.dispatch)
    replacements = [
        (fake_mode, "dispatch", kernels),
        (tracing, "__torch_dispatch__", MethodType(_CompositeOps(tracing, kernels), tracing)),
        (tracing.tracer, "create_node", _StackTraces(tracing.tracer).create_node),
        *((SymNode, name, _remembering(getattr(SymNode, name))) for name in _ARITHMETIC),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


class _NewTensor(NamedTuple):
    """A result that shares no memory with its op's operands."""

    layout: private.FakeLayout
    requires_grad: bool
    is_view: bool
    """Whether autograd takes it for a view, of a value inside the op."""


class _CompositeOps:
    """Stands before the tracer, and traces a repeated op such as `linear` without taking it apart again.

    The graph has one node for it, yet its result takes autocast's casts and several kernels to work out.
    """

    def __init__(self, tracing: Any, kernels: FakeResults) -> None:
        self._trace, self._tracer, self._kernels = tracing.__torch_dispatch__, tracing.tracer, kernels
        self._results: dict[Hashable, _NewTensor | None] = {}

    def __call__(self, _tracing: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signature = call_signature(op, args, kwargs) if private.is_taken_apart(op) else None
        operands = operands_of(args, kwargs) if signature else []
        if not (operands and all(map(self._is_computed, operands)) and private.only_autograd_watches()):
            return self._trace(op, types, args, kwargs)
        key = signature, _settings()
        if known := self._results.get(key):
            return self._replay(op, args, kwargs, known)
        versions, reads = list(map(version_of, operands)), self._kernels.value_reads
        result = self._trace(op, types, args, kwargs)
        if key not in self._results and reads == self._kernels.value_reads:
            is_new = is_reusable(result) and not any(private.share_storage(result, t) for t in operands)
            if is_new and self._is_result_of(op, result) and versions == list(map(version_of, operands)):
                self._results[key] = _NewTensor(
                    private.FakeLayout(result), result.requires_grad, private.is_view(result)
                )
            self._results.setdefault(key)
        return result

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether a node gives the tensor, and the tracer does not know its values."""
        slot = get_proxy_slot(tensor, self._tracer, None)
        return slot is not None and slot.constant is None

    def _is_result_of(self, op: Any, tensor: torch.Tensor) -> bool:
        return self._is_computed(tensor) and get_proxy_slot(tensor, self._tracer).proxy.node.target is op

    def _replay(self, op: Any, args: Any, kwargs: Any, known: _NewTensor) -> torch.Tensor:
        proxy = private.add_node(self._tracer, op, args, kwargs)
        result: torch.Tensor = known.layout.new_tensor()
        if known.requires_grad:
            source = next(operand for operand in operands_of(args, kwargs) if operand.requires_grad)
            result = self._kernels.as_computed_from(source, result)
        if known.is_view:
            result = torch.ops.aten.alias.default(result)
        return track_tensor_tree(result, proxy, constant=None, tracer=self._tracer)


def _settings() -> Hashable:
    """What decides, beside its operands, how an op is taken apart."""
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), autocast, private.enabled_cpu_kernels()


def _remembering(method: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
    """Caches arithmetic on sizes that no graph records, as when a kernel multiplies out its strides."""
    results: dict[Hashable, SymNode] = {}

    def remembered(left: SymNode, right: SymNode) -> SymNode:
        are_sizes = type(left.hint) is int and type(right.hint) is int
        if not are_sizes or get_proxy_mode():
            return method(left, right)
        key = left.shape_env, private.first_formula(left), private.first_formula(right)
        if (result := results.get(key)) is None:
            result = results[key] = method(left, right)
        return result

    return remembered


class _StackTraces:
    """Gives a new node the text of an earlier node's stack, if the same calls led to both."""

    def __init__(self, tracer: Any) -> None:
        self._tracer, self._create_node = tracer, tracer.create_node
        self._texts: dict[tuple[int, ...], str] = {}
        self._codes: list[CodeType] = []
        """Holding them keeps their ids from being used again."""

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        codes, places = [], []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            codes.append(frame.f_code)
            places.append(frame.f_lasti)
            frame = frame.f_back
        key, records = (*map(id, codes), *places), self._tracer.record_stack_traces
        text = self._texts.get(key)
        self._tracer.record_stack_traces = records and text is None
        try:
            node: fx.Node = self._create_node(*args, **kwargs)
        finally:
            self._tracer.record_stack_traces = records
        if text is not None:
            node.stack_trace = node.stack_trace or text
        elif node.stack_trace:
            self._texts[key] = node.stack_trace
            self._codes += codes
        return node
