"""A traced loss in the form that the analyses and the splitter share."""

import hashlib
import inspect
import re
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.formulas import ValueFormulas
from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.sizes import SymbolicSizes, expression
from autostage.runtime.model.masked_means import CountGuard
from autostage.runtime.torch_private import is_aten_op, named_arguments, tree_leaves
from autostage.runtime.user_code.frames import user_line

ATTENTION_MASK = "attention_mask"
"""The kind of op that builds the mask of the attention after it, or gives None if the batch needs none."""
MAX_FLASH_HEAD_SIZE = 256
"""The largest attention head that CUDA's flash kernel takes."""
USER_CODE = {"autograd_function", "gradient_hook", "hooked_module"}
FUSED_SUFFIX = "-fused"
"""Ends a fused program's fingerprint, from which a rank learns what the tracer decided."""
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


@dataclass(eq=False)
class Program:
    """A traced loss as a flat list of fx nodes, with its inputs, weights and symbolic sizes."""

    ops: list[fx.Node]
    """All ops in the order in which they run, starting with the `inputs`."""
    inputs: list[fx.Node]
    """The batch's tensors and, last, the scale of each masked mean."""
    state: dict[fx.Node, str]
    """Parameters and buffers by name; a tied one has one node."""
    constants: dict[fx.Node, Any]
    """Other tensors that the model refers to, and the subgraphs of ops such as `torch.cond`."""
    attribute_paths: dict[fx.Node, str]
    """The path in the model of each constant that is a plain attribute of it."""
    trainable: set[fx.Node]
    loss: fx.Node
    counts: list[fx.Node]
    """What each masked mean divides by. They are computed from the batch alone, ahead of the step."""
    sizes: SymbolicSizes
    guards: list[CountGuard] = field(default_factory=list)
    """The guard of each of the `counts`."""
    counted_means: list[bool] = field(default_factory=list)
    """For each masked mean in the order of the calls, whether it is in `counts`. An accuracy is not."""
    inspected: set[str] = field(default_factory=set)
    """The weights whose dtype the model's code looks at, which no op shows."""
    original: "Program | None" = None
    """The program in its traced order, if this one was reordered."""
    named: dict[str, fx.Node | float] = field(default_factory=dict)
    """The numbers that the loss returns beside itself."""
    named_rows: dict[str, fx.Node] = field(default_factory=dict)
    """The tensors that it returns with a row for each sample, if they were asked for."""
    values: ValueFormulas = field(default_factory=ValueFormulas)
    side_ops: set[fx.Node] = field(default_factory=set)
    """The ops that only those need. Not all are in `ops`: the host runs the rest, or nobody does."""

    @property
    def is_fused(self) -> bool:
        return any(traits_of(op.target) for op in self.ops)

    def forget_order(self) -> None:
        """Drops what was worked out from `ops`, after they have changed."""
        for cached in ("index", "last_use", "fingerprint"):
            vars(self).pop(cached, None)

    def reordered(self, order: Sequence[int]) -> "Program":
        return replace(self, ops=[self.ops[index] for index in order], original=self.original or self)

    @cached_property
    def index(self) -> dict[fx.Node, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @cached_property
    def last_use(self) -> dict[fx.Node, int]:
        last = {source: index for index, op in enumerate(self.ops) for source in op.all_input_nodes}
        return {**last, self.loss: len(self.ops)}

    def live(self, cut: int) -> list[fx.Node]:
        """The values that cross a cut just before op `cut`."""
        if cut == 0:
            return self.inputs
        return [op for op in self.ops[:cut] if self.last_use.get(op, 0) >= cut]

    def state_in(self, start: int, stop: int) -> list[fx.Node]:
        """Returns the weights and buffers that ops `start` to `stop` read."""
        read = (source for op in self.ops[start:stop] for source in op.all_input_nodes)
        return list(dict.fromkeys(source for source in read if source in self.state))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ops, their connections and the weights' shapes. It ties a plan to its trace."""
        digest = hashlib.sha256()
        for op in self.ops:
            sources = [
                (self.state[n], tuple(value(n).shape)) if n in self.state else self.index.get(n)
                for n in op.all_input_nodes
                if n not in self.sizes.expressions
            ]
            digest.update(repr((kind(op), sources)).encode())
        return digest.hexdigest()[:32] + FUSED_SUFFIX * self.is_fused


def value(node: Any) -> Any:
    """The fake tensor, or other value, that the node had in the trace."""
    return node.meta.get("val")


def tensors(node: fx.Node) -> list[torch.Tensor]:
    traced = value(node)
    if isinstance(traced, torch.Tensor):
        return [traced]
    return [leaf for leaf in tree_leaves(traced) if isinstance(leaf, torch.Tensor)]


def shape_of(node: fx.Node) -> list[Any]:
    """Returns the shape as numbers and formulas, which compare without adding guards to the trace."""
    return list(map(expression, value(node).shape))


def kind(node: fx.Node) -> str:
    """Returns the op's name without namespace or overload, such as `linear`."""
    if node.op == "placeholder":
        return "input"
    return (getattr(node.target, "__name__", None) or str(node.target)).partition(".")[0]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen op's or a fused op's arguments by name, with defaults filled in."""
    if callable(node.target) and traits_of(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return bound.arguments
    return named_arguments(node.target, node.args, node.kwargs) if is_aten_op(node.target) else {}


def is_training_norm(node: fx.Node) -> bool:
    """Whether the op is a BatchNorm that takes its statistics from the batch."""
    return kind(node) == "batch_norm" and arguments(node)["training"]


def training_norms(program: Program) -> set[fx.Node]:
    return {op for op in program.ops if is_training_norm(op)}


def module_paths(node: fx.Node) -> list[str]:
    """Returns the paths of the modules whose forward was running at this op, outermost first."""
    return [path.partition(".")[2] for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def module_path(node: fx.Node) -> str:
    return (module_paths(node) or [""])[-1]


def source_of(node: fx.Node) -> str:
    """` at file:line` of the forward method that made the node. Export records no other frames."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    line = user_line(traceback.FrameSummary(file, int(number), "") for file, number in frames)
    return line or f" (op {kind(node)} of {module_path(node) or 'Training.loss'})"


def ancestors(*roots: fx.Node, stop: Collection[fx.Node] = ()) -> set[fx.Node]:
    """The roots and all that they are computed from, going no further back than `stop`."""
    found, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        new = set(() if node in stop else node.all_input_nodes) - found
        found |= new
        pending += new
    return found
