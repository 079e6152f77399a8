"""Arranges a graph's ops by the modules that ran them, and finds the blocks that repeat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan

Path = tuple[str, ...]

_DEEPEST = 12
_FEWEST_IN_A_ROW, _FEWEST_SIDE_BY_SIDE = 3, 8
"""Identical blocks side by side are branches, which are worth seeing unless there are many."""


class ModuleTree:
    """A model's modules, with the ops of each and the stage and FLOPs of each op."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.ops, self.branched = graph, graph.ops, plan.branched
        self.stage_of = [0] * len(self.ops)
        order = plan.op_order or range(len(self.ops))
        for chunk in plan.chunks:
            for op in order[chunk.start : chunk.stop]:
                self.stage_of[op] = chunk.stage
        self.path_of: list[Path] = [
            tuple(op.module.split(".")[:_DEEPEST]) if op.module else () for op in self.ops
        ]
        self.ops_in: dict[Path, list[int]] = defaultdict(list)
        """The ops within each module, without those that depend on neither the batch nor trained weights."""
        for index, path in enumerate(self.path_of):
            for depth in range(len(path) + 1) if self.varies[index] else ():
                self.ops_in[path[:depth]].append(index)
        self.children: dict[Path, list[Path]] = {path: [] for path in self.ops_in}
        for path in filter(None, self.ops_in):
            self.children[path[:-1]].append(path)
        size = plan.micro_batch_size
        self.flops = [
            sum(fixed + size * each for fixed, each in (op.flops, op.backward_flops)) for op in self.ops
        ]

    def elements(self, ops: Sequence[int]) -> int:
        read = {parameter for op in ops for parameter in self.ops[op].parameters}
        return sum(self.graph.parameters[parameter].elements for parameter in read)

    def trains(self, op: int) -> bool:
        return any(self.graph.parameters[parameter].trainable for parameter in self.ops[op].parameters)

    def is_cut(self, path: Path) -> bool:
        return len({self.stage_of[op] for op in self.ops_in[path]}) > 1

    @cached_property
    def varies(self) -> list[bool]:
        """Whether each op depends on the batch or on trained weights. The others make masks and tables."""
        varies: list[bool] = []
        for index, op in enumerate(self.ops):
            varies.append(op.kind == "input" or self.trains(index) or any(varies[i] for i in op.inputs))
        return varies if any(varies) else [True] * len(varies)

    @cached_property
    def copies(self) -> dict[Path, list[Path]]:
        """For each block that repeats, all the blocks that are identical to it."""
        copies: dict[Path, list[Path]] = {}
        for parent, children in self.children.items():
            kinds = list(self._alike(parent))
            copies |= {block: alike for alike in kinds for block in alike}
            if kinds and (usual := self._outline(max(kinds, key=len)[0])):
                # A first block often has more than the others, such as a projection or a position table.
                copies |= {c: [c] for c in children if c not in copies and self._outline(c) > usual}
        return copies

    def _outline(self, block: Path) -> set[tuple[Path, str]]:
        """Returns the kind of each op with weights, with the inner module that runs it."""
        with_weights = (op for op in self.ops_in[block] if self.ops[op].parameters)
        inner = ((self.path_of[op][len(block) :], self.ops[op].kind) for op in with_weights)
        return {(path, kind) for path, kind in inner if path}

    def _alike(self, parent: Path) -> Iterator[list[Path]]:
        numbered = [child for child in self.children[parent] if re.search(r"\d$", child[-1])]
        shapes: dict[tuple[tuple[str, int], ...], list[Path]] = defaultdict(list)
        for child in numbered if len(numbered) >= _FEWEST_IN_A_ROW else ():
            shape = tuple((self.ops[op].kind, self.elements([op])) for op in self.ops_in[child])
            shapes[shape].append(child)
        for blocks in shapes.values():
            first_inputs = Counter(self._first_input(block) for block in blocks)
            side_by_side = len(first_inputs) == 1
            if len(blocks) >= (_FEWEST_SIDE_BY_SIDE if side_by_side else _FEWEST_IN_A_ROW):
                yield blocks

    def _first_input(self, block: Path) -> int | None:
        inputs = (source for op in self.ops_in[block] for source in self.ops[op].inputs)
        return next((source for source in inputs if self.varies[source]), None)
