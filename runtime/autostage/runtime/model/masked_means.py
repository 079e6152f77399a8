"""Finds the means over unmasked labels in a loss.

The average of the micro-batches' means is not the batch's mean when their label counts differ.
So each such mean is taken apart into its total and its count, and the caller says how to divide.
The same code runs under the tracer and around a model that trains whole.
"""

import inspect
import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from autostage.runtime.torch_private import version_of
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import is_user_file
from autostage.runtime.user_code.seeding import stable_hash

MAX_MEANS = 128


class CountGuard(NamedTuple):
    """How a loss keeps its count from being zero, as in `n.clamp(min=1)` or `n + 1e-8`.

    It applies to the whole batch's count, not to a micro-batch's.
    """

    floor: float = 0.0
    epsilon: float = 0.0

    def reciprocal(self, count: Any) -> torch.Tensor:
        """Returns 1 / the guarded count, or 0 if that is zero, so that a fully masked batch adds nothing."""
        count = count if isinstance(count, torch.Tensor) else torch.tensor(count, dtype=torch.float64)
        divisor = (count.clamp(min=self.floor) if self.floor else count) + self.epsilon
        return torch.where(divisor == 0, 0.0, 1 / divisor)


UNGUARDED = CountGuard()
Divide = Callable[[torch.Tensor, torch.Tensor, CountGuard], torch.Tensor]
"""(total, count, its guard) -> the value that stands for total / count."""

_CLASS_LOSSES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}
_PAIR_LOSSES = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
}
_SUMS = {"sum", "count_nonzero"}
_CASTS = {"to", "float", "double", "type_as", "detach"}
_FLOORS = {"clamp", "clamp_min", "clip"}
_ADDS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_READS = {"item", "__int__", "__float__", "tolist"}
_DIVIDES = {"div", "divide", "true_divide", "__truediv__", "__div__"}


class _Tag(NamedTuple):
    source: torch.Tensor
    """The sum that a count was made from, or the mask that chose a tensor's rows."""
    guard: CountGuard
    versions: tuple[int, int]


class _Tags:
    """Tags on tensors. A tag expires when its tensor or its source is written to."""

    def __init__(self) -> None:
        self._tags = WeakTensorKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._tags)

    def get(self, value: Any) -> _Tag | None:
        tag = self._tags.get(value) if isinstance(value, torch.Tensor) else None
        return tag if tag and tag.versions == (version_of(value), version_of(tag.source)) else None

    def set(self, value: torch.Tensor, source: torch.Tensor, guard: CountGuard) -> None:
        self._tags[value] = _Tag(source, guard, (version_of(value), version_of(source)))


class MaskedMeans(TorchFunctionMode):
    """Intercepts each masked mean in a pass, and hands its total and its count to `divide`.

    It recognises `ignore_index`, `total / mask.sum()` and `values[mask].mean()`.
    """

    def __init__(self, divide: Divide) -> None:
        super().__init__()
        self._divide = divide
        self._watcher = divide if isinstance(divide, MeanTerms) and divide.by_site else None
        self._counts, self._selections = _Tags(), _Tags()
        self.findings = 0
        """How many calls so far were a mean, or made what may become one."""

    def follows(self, value: Any) -> bool:
        """Whether the value is a count, or a selection by mask, that may become part of a mean."""
        return bool(self._counts.get(value) or self._selections.get(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if parts := self._total_and_count(func, name, args, kwargs):
            self.findings += 1
            self._found_mean(*parts)
            if self._watcher:
                return self._watcher(*parts, func not in _CLASS_LOSSES or any(map(self.follows, args)))
            return self._divide(*parts)
        # Read before the call, which may be in place.
        counts, selections = (
            [tags.get(value) for value in args] if tags else [] for tags in (self._counts, self._selections)
        )
        result = func(*args, **kwargs)
        if self._watcher and name == "__bool__":
            self._watcher.note_branch(result)
        elif self._watcher and name in _READS and any(counts):
            return self._watcher.note_count_read(result)
        if args and isinstance(result, torch.Tensor):
            if result.ndim == 0:
                self._track_count(
                    name,
                    [*args[1:], *(v if k in ("min", "other") else None for k, v in kwargs.items())],
                    counts,
                    result,
                )
            else:
                self._track_selection(name, args, selections, result)
            self.findings += bool(self._counts or self._selections) and self.follows(result)
        return result

    def _found_mean(self, total: torch.Tensor, count: torch.Tensor, guard: CountGuard) -> None:
        """Tells a subclass what the current call was taken apart into."""

    def _total_and_count(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor, CountGuard] | None:
        if func in _CLASS_LOSSES:
            return _class_loss_parts(func, args, kwargs)
        if name in _DIVIDES and len(args) == 2 and not kwargs and (count := self._counts.get(args[1])):
            is_total = isinstance(args[0], torch.Tensor) and args[0].ndim == 0 and args[0].is_floating_point()
            return (args[0], count.source, count.guard) if is_total else None
        if not (args and (selection := self._selections.get(args[0]))):
            return None
        if name == "mean" and len(args) == 1 and not kwargs:
            values = args[0]
        elif func in _PAIR_LOSSES and kwargs.get("reduction") == "mean":
            values = func(*args, **{**kwargs, "reduction": "none"})
        else:
            return None
        return values.sum() / math.prod(values.shape[1:]), selection.source.sum(), UNGUARDED

    def _track_count(self, name: str, rest: list[Any], tags: list[_Tag | None], result: torch.Tensor) -> None:
        first, are_plain = next(iter(tags), None), all(tag and tag.guard == UNGUARDED for tag in tags)
        adds_counts = name in _ADDS and len(tags) == 2 and len(rest) == 1 and are_plain
        if (name in _SUMS or adds_counts) and not result.requires_grad:
            self._counts.set(result, result, UNGUARDED)
        elif (
            first and name in _CASTS and (result.is_floating_point() or not first.source.is_floating_point())
        ):
            self._counts.set(result, first.source, first.guard)
        elif first and first.guard == UNGUARDED and (guard := _guard_of(name, rest)) is not None:
            self._counts.set(result, first.source, guard)

    def _track_selection(self, name: str, args: Any, tags: list[_Tag | None], result: torch.Tensor) -> None:
        if name in ("__getitem__", "masked_select") and len(args) > 1 and _is_mask(args[1]):
            if name == "__getitem__" or args[1].shape == args[0].shape:
                self._selections.set(result, args[1], UNGUARDED)
            return
        for source, tag in zip(args, tags, strict=False):
            # Compared as text, since comparing traced sizes would make the tracer guess.
            if tag and str(source.shape[0]) == str(result.shape[0]):
                self._selections.set(result, tag.source, UNGUARDED)


@dataclass
class MeanCall:
    """One mean over labels, in one pass."""

    place: int
    """Its index among the pass's means."""
    count: torch.Tensor
    guard: CountGuard = UNGUARDED
    lines: tuple[int, ...] = ()
    """The line numbers of the user's frames, outermost first. Loops aside, they sort in calling order."""
    repeat: int = 0
    """How often the pass had called that site before."""
    branches: int = 0
    """For a mean over selected rows, a digest of the branches that loops took on tensors before it."""
    where: str = ""
    has_gradient: bool = True

    @property
    def site(self) -> int:
        return stable_hash(self.lines)

    @property
    def key(self) -> tuple[tuple[int, ...], int]:
        return self.lines, self.repeat


class MeanTerms:
    """A `Divide` that records one forward pass's means, and may weight each."""

    def __init__(
        self,
        weigh: Callable[[MeanCall], float | None] | None = None,
        by_site: bool = False,
        miscounts: bool = False,
    ) -> None:
        """`weigh` gives what a total is multiplied by, or None to divide it by its own count.

        Without a graph, passes may differ, and their means are told apart `by_site`.

        With `miscounts`, a count that Python reads is one too high, to see if that matters.
        """
        self.calls: list[MeanCall] = []
        self.counts_read: list[str] = []
        self.by_site, self.miscounts, self._weigh = by_site, miscounts, weigh
        self._repeats = Counter[tuple[int, ...]]()
        self._branches: dict[tuple[int, ...], list[bool]] = {}

    @property
    def counts(self) -> list[torch.Tensor]:
        return [call.count for call in self.calls]

    def __call__(
        self, total: torch.Tensor, count: torch.Tensor, guard: CountGuard, is_selection: bool = False
    ) -> torch.Tensor:
        call = MeanCall(len(self.calls), count, guard, has_gradient=total.requires_grad)
        if self.by_site:
            call.lines, call.where = user_lines()
            call.repeat = self._repeats[call.lines]
            self._repeats[call.lines] += 1
            looped = [taken for taken in self._branches.values() if len(taken) > 1 and any(taken)]
            call.branches = stable_hash(looped) if is_selection else 0
        self.calls.append(call)
        return total * self.scale(call)

    def clear(self) -> None:
        for record in (self.calls, self.counts_read, self._repeats, self._branches):
            record.clear()

    def scale(self, call: MeanCall) -> torch.Tensor | float:
        scale = self._weigh(call) if self._weigh else None
        return call.guard.reciprocal(call.count) if scale is None else scale

    def note_branch(self, taken: bool) -> None:
        self._branches.setdefault(user_lines()[0], []).append(taken)

    def note_count_read(self, count: Any) -> Any:
        self.counts_read.append(user_lines()[1])
        return count + 1 if self.miscounts else count


def user_lines() -> tuple[tuple[int, ...], str]:
    """The line numbers of the user's frames within the loss, and the innermost one for a message."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inside = takewhile(lambda frame: frame.f_code is not Training.compute_result.__code__, frames)
    theirs = [frame for frame in inside if is_user_file(frame.f_code.co_filename)]
    where = f" at {Path(theirs[0].f_code.co_filename).name}:{theirs[0].f_lineno}" if theirs else ""
    return tuple(frame.f_lineno for frame in reversed(theirs)), where


def _is_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool


def _guard_of(name: str, rest: list[Any]) -> CountGuard | None:
    if len(rest) != 1 or not isinstance(rest[0], int | float) or rest[0] < 0:
        return None
    if name in _FLOORS:
        return CountGuard(floor=rest[0])
    return CountGuard(epsilon=rest[0]) if name in _ADDS - {"add_", "__iadd__"} else None


def _class_loss_parts(
    func: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor, CountGuard] | None:
    bound = _CLASS_LOSSES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    target = given["target"]
    legacy = given["size_average"] is not None or given["reduce"] is not None
    if given["reduction"] != "mean" or legacy or target.is_floating_point():
        return None
    counted = target != given["ignore_index"]
    if given["weight"] is not None:
        counted = given["weight"][target * counted] * counted
    return func(**{**given, "reduction": "sum"}), counted.sum(), UNGUARDED
