"""Folds thousands of ops into the few dozen boxes that a person can read.

A fold is a run of ops in the traced order, on one stage, so the folds form an acyclic graph too. Modules are
opened where that shows branches, as deep as there is room. A row of identical blocks is one fold for each
stage.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise, takewhile
from typing import Literal

from autostage.report.figures.modules import ModuleTree, Path

Role = Literal["input", "module", "siblings", "repeats", "glue"]
"""What a fold stands for. `glue` is the ops that a module runs between the calls of its children."""

_MAX_BOXES, _MAX_PATH_BOXES = 72, 28
"""The most boxes in all, and on the longest path. Each change of stage allows one more."""
_LONGEST_CHAIN = 5
_LARGE_MODULE, _LARGE_GLUE = 0.2, 0.01
"""Fractions of all FLOPs."""


@dataclass
class Fold:
    """A run of ops that is drawn as one box."""

    role: Role
    path: Path
    """The module's path. For `repeats`, that of the module that holds the blocks."""
    ops: list[int]
    sources: set[int] = field(default_factory=set)
    """Earlier folds that it reads."""


class Folding:
    """Divides the ops of the whole model, or of one block, into folds."""

    def __init__(self, modules: ModuleTree, root: Path = ()) -> None:
        self._modules, self._root = modules, root
        self._ops = modules.ops_in[root]
        self.flops = sum(modules.flops[op] for op in self._ops)
        self._is_worth_opening = cache(self._shows_more_when_open)
        self._is_folded = cache(self._repeats)

    def folds(self) -> list[Fold]:
        stages = [self._modules.stage_of[op] for op in self._ops]
        changes = sum(one != other for one, other in pairwise(stages))

        def fit(folds: list[Fold]) -> bool:
            return len(folds) <= _MAX_BOXES + changes and _length(folds) <= _MAX_PATH_BOXES + changes

        deepest = max(len(self._modules.path_of[op]) for op in self._ops)
        for depth in range(max(deepest, len(self._root) + 1), len(self._root), -1):
            folds = self._connected(list(self._runs(depth)))
            if not fit(folds):
                folds = self._connected(self._without_chains(folds))
            if fit(folds):
                return folds
        return self._connected(self._in_batches(folds, 1 + len(folds) // _MAX_PATH_BOXES))

    def _repeats(self, path: Path) -> bool:
        """Whether a block is folded with its copies. One whose branches are on several stages is shown
        alone."""
        modules = self._modules
        return path in modules.copies and not (modules.branched and modules.is_cut(path))

    def _shows_more_when_open(self, path: Path) -> bool:
        modules = self._modules
        ops, children = modules.ops_in[path], modules.children[path]
        if any(self._is_folded(child) or self._is_worth_opening(child) for child in children):
            return True
        joins = any(sum(modules.varies[i] for i in set(modules.ops[op].inputs)) > 1 for op in ops)
        with_weights = sum(modules.elements(modules.ops_in[child]) > 0 for child in children)
        large = sum(modules.flops[op] for op in ops) > _LARGE_MODULE * self.flops
        return with_weights >= 2 and (joins or (large and with_weights >= 3))

    def _place(self, path: Path, depth: int) -> tuple[Role, Path]:
        for length in range(len(self._root) + 1, len(path) + 1):
            module = path[:length]
            if self._is_folded(module):
                return "repeats", module[:-1]
            if length == depth or not self._is_worth_opening(module):
                return "module", module
        return "glue", path

    def _runs(self, depth: int) -> Iterator[Fold]:
        modules, place = self._modules, cache(self._place)
        places = {
            op: ("input", ()) if modules.ops[op].kind == "input" else place(modules.path_of[op], depth)
            for op in self._ops
        }
        # A loop may do more than call its block: add a residual, or call a block of a second list.
        last_of = {where: op for op, where in places.items() if where[0] == "repeats"}
        row = None
        for op, where in places.items():
            if row and op <= last_of[row] and where[0] in ("glue", "repeats"):
                places[op] = row
            else:
                row = where if where[0] == "repeats" else None
        for ((role, path), _), ops in groupby(self._ops, lambda op: (places[op], modules.stage_of[op])):
            yield Fold(role, path, list(ops))

    def _connected(self, runs: list[Fold]) -> list[Fold]:
        """Sets each run's sources, and drops the runs that only pass values on."""
        modules, folds = self._modules, list[Fold]()
        origins: dict[int, set[int]] = {}
        if self._root:
            folds.append(Fold("input", (), []))
            read = {i for op in self._ops for i in modules.ops[op].inputs if modules.varies[i]}
            outer = read.difference(self._ops)
            origins = {op: {0} for op in [i for i in outer if modules.ops[i].needs_grad] or outer}
        for run in runs:
            sources, own, joins = set[int](), set(run.ops), False
            for op in run.ops:
                inputs = modules.ops[op].inputs
                origins[op] = set[int]().union(*(origins.get(i, ()) for i in inputs))
                sources.update(*(origins.get(i, ()) for i in inputs if i not in own))
                joins = joins or len(origins[op]) > 1
            if self._is_shown(run, joins) or run is runs[-1]:
                origins |= {op: {len(folds)} for op in own - self._aliases(run)}
                folds.append(Fold(run.role, run.path, run.ops, sources))
        return folds

    def _aliases(self, run: Fold) -> set[int]:
        """Returns the run's leading casts. In the trace, a residual around the module reads those too."""
        ops = self._modules.ops
        return set(takewhile(lambda op: len(ops[op].inputs) == 1 and ops[op].kind == "to", run.ops[:-1]))

    def _is_shown(self, run: Fold, joins: bool) -> bool:
        modules = self._modules
        large = sum(modules.flops[op] for op in run.ops) > _LARGE_GLUE * self.flops
        return run.role != "glue" or joins or large or any(map(modules.trains, run.ops))

    def _without_chains(self, folds: list[Fold]) -> list[Fold]:
        """Joins sibling modules that only follow each other into one fold."""
        readers = [0] * len(folds)
        for source in (source for fold in folds for source in fold.sources):
            readers[source] += 1
        chains = [folds[:1]]
        for index, (before, fold) in enumerate(pairwise(folds)):
            siblings = before.role == fold.role == "module" and before.path[:-1] == fold.path[:-1]
            follows = fold.sources == {index} and readers[index] == 1
            if not (siblings and follows and self._stage(before) == self._stage(fold)):
                chains.append([])
            chains[-1].append(fold)
        return self._in_pieces(chains, _LONGEST_CHAIN)

    def _in_batches(self, folds: list[Fold], size: int) -> list[Fold]:
        rows = [list(row) for _, row in groupby(folds[1:], self._stage)]
        return self._in_pieces([folds[:1], *rows], size)

    def _in_pieces(self, rows: list[list[Fold]], size: int) -> list[Fold]:
        pieces = (row[at : at + size] for row in rows for at in range(0, len(row), size))
        return self._with_gaps([_joined(piece) if piece[1:] else piece[0] for piece in pieces])

    def _with_gaps(self, folds: list[Fold]) -> list[Fold]:
        """Adds to each fold the dropped ops within it, and makes runs of those between folds."""
        holder = {
            op: index
            for index, fold in enumerate(folds)
            if fold.ops
            for op in range(fold.ops[0], fold.ops[-1] + 1)
        }
        runs = []
        for (index, _), ops in groupby(self._ops, lambda op: (holder.get(op), self._modules.stage_of[op])):
            like = Fold("glue", self._root, []) if index is None else folds[index]
            runs.append(Fold(like.role, like.path, list(ops)))
        return runs

    def _stage(self, fold: Fold) -> int:
        return self._modules.stage_of[fold.ops[0]]


def _length(folds: list[Fold]) -> int:
    lengths: list[int] = []
    for fold in folds:
        lengths.append(1 + max((lengths[source] for source in fold.sources), default=0))
    return max(lengths)


def _joined(folds: list[Fold]) -> Fold:
    return Fold("siblings", (), [op for fold in folds for op in fold.ops])
