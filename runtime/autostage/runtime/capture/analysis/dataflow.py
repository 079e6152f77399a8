"""Where gradients flow in a program, and where it can be cut without changing them."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import fx

from autostage.runtime.capture.analysis.aliases import Aliases, written_inputs
from autostage.runtime.capture.analysis.precision import only_in_bf16, reads_in_bf16
from autostage.runtime.capture.program import ATTENTION_MASK, Program, kind, tensors, value
from autostage.runtime.capture.regions import grad_is_enabled

_NO_GRADIENT = {"detach", "detach_", "gradient_hook", "full_like", "new_full"} | {
    name for fill in ("zeros", "ones", "empty", "rand", "randn") for name in (f"{fill}_like", f"new_{fill}")
}
# These read the values of their first tensor only. The others just give a shape or a dtype.
_FIRST_ONLY = {"type_as", "expand_as", "view_as", "reshape_as", "to"}


class Dataflow:
    """Lazily computed facts about a program: aliases, in-place writes, gradient flow and legal cuts."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.aliases = Aliases(program.loss.graph.nodes)
        self.members: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in (*program.state, *program.constants, *program.ops):
            self.members[self.aliases.group(node)].append(node)
        self.last_write = {
            self.aliases.group(target): index
            for index, op in enumerate(program.ops)
            for target in written_inputs(op)
        }

    def is_written_from(self, node: fx.Node, index: int) -> bool:
        """Whether op `index` or a later one writes to the value's memory."""
        return self.last_write.get(self.aliases.group(node), -1) >= index

    def aliases_live_across(self, node: fx.Node, index: int) -> list[fx.Node]:
        """Returns the values sharing `node`'s memory that are made before op `index` and read after it."""
        program, members = self.program, self.members[self.aliases.group(node)]
        return [n for n in members if program.index.get(n, index) < index < program.last_use.get(n, 0)]

    @cached_property
    def needs_grad(self) -> set[fx.Node]:
        """The values, weights included, that lie on a differentiable path from a weight to the loss."""
        carries = set(self.program.trainable)
        for op in self.program.ops:
            if carries.intersection(_differentiable_inputs(op)):
                carries.add(op)
                # A write into a view makes the whole tensor depend on what was written.
                for target in written_inputs(op):
                    if target not in self.program.state:
                        carries.update(filter(_is_float, self.members[self.aliases.group(target)]))
        reached = {self.program.loss}
        for op in reversed(self.program.ops):
            written = (self.members[self.aliases.group(target)] for target in written_inputs(op))
            if op in reached or any(reached.intersection(group) for group in written):
                reached.update([op, *_differentiable_inputs(op)])
        return carries & reached

    @cached_property
    def only_in_bf16(self) -> set[fx.Node]:
        """The fp32 weights and values that every reader rounds to bf16, so that a bf16 copy serves them."""
        return only_in_bf16(self.program, lambda node: self.is_written_from(node, 0))

    def reads_copy(self, op: fx.Node, source: fx.Node) -> bool:
        """Whether the op reads the step's bf16 copy of this weight. Other ops may need the original."""
        return (
            source in self.program.state
            and not self.is_written_from(source, 0)
            and reads_in_bf16(op, source, self.only_in_bf16)
        )

    def wire_dtype(self, node: fx.Node) -> torch.dtype:
        """Returns the dtype in which a value and its gradient are sent across a cut."""
        return torch.bfloat16 if node in self.only_in_bf16 else value(node).dtype

    @cached_property
    def overwrites(self) -> list[list[fx.Node]]:
        """For each op, the earlier ops' values that it changes in place and that are still to be read.

        Only aliases made so far count, so a chunk that overwrites a value always has that value.
        """
        program, so_far, result = self.program, Aliases(), []
        live: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for index, op in enumerate(program.ops):
            changed = []
            for target in written_inputs(op):
                members = live[self.aliases.group(target)]
                members[:] = [node for node in members if program.last_use.get(node, 0) > index]
                changed += [node for node in members if so_far.group(node) is so_far.group(target)]
            result.append(list(dict.fromkeys(changed)))
            so_far.add(op)
            live[self.aliases.group(op)].append(op)
        return result

    @cached_property
    def legal_cuts(self) -> list[int]:
        """The indices of the ops at which a plan's chunk may start.

        A side op stays with the op whose result it reduces, and each chunk has a part of the loss.
        """
        program = self.program
        own = [at for at, op in enumerate(program.ops) if op not in program.side_ops]
        return sorted(set(self.possible_cuts).intersection(own[len(program.inputs) + 1 :]))

    @cached_property
    def possible_cuts(self) -> list[int]:
        """The indices of the ops before which a cut changes no result."""
        program = self.program
        count = len(program.ops)
        blocked = np.zeros(count + 1, dtype=bool)
        blocked[: len(program.inputs) + 1] = True
        for index, op in enumerate(program.ops):
            if not self._can_be_sent(op):
                blocked[index + 1 : program.last_use.get(op, index) + 1] = True
            if kind(op) in ("gradient_hook", "as_strided"):
                # A hook must see all of a tensor's gradient, and as_strided needs the original strides.
                source = op.all_input_nodes[0]
                blocked[program.index.get(source, 0) + 1 : index + 1] = True
        for group, last_write in self.last_write.items():
            members = self.members[group]
            if any(node not in program.index for node in members):
                # A buffer that is written exists once, so everything that touches it stays together.
                uses = [program.index[u] for node in members for u in node.users if u in program.index]
                blocked[min(uses) + 1 : max(uses) + 1] = True
                continue
            # Sending two views of one tensor makes two tensors, and a later write reaches only one.
            live = np.zeros(count + 1, dtype=int)
            for node in members:
                live[program.index[node] + 1 : program.last_use.get(node, 0) + 1] += 1
            blocked[: last_write + 1] |= live[: last_write + 1] > 1
        return [cut for cut in range(count) if not blocked[cut]]

    def _can_be_sent(self, op: fx.Node) -> bool:
        traced = value(op)
        return (
            isinstance(traced, torch.Tensor)
            and kind(op) != ATTENTION_MASK
            and traced.layout == torch.strided
            and all(map(self.program.sizes.is_known, traced.shape))
        )


def _is_float(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors(node))


def _differentiable_inputs(op: fx.Node) -> list[fx.Node]:
    name = kind(op)
    if name in _NO_GRADIENT or not _is_float(op):
        return []
    if not grad_is_enabled(op):
        return written_inputs(op)  # A write in place hands back the same tensor, history and all.
    return op.all_input_nodes[:1] if name in _FIRST_ONLY else op.all_input_nodes
