"""Finds a traced value again in a pass of the user's own module, by the call that makes it."""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from autostage.runtime.model.masked_means import CountGuard, Divide, MaskedMeans

_TORCH = f"{Path(torch.__file__).parent}/"


class CallSite(NamedTuple):
    """One result of one call to torch. The tracer and a plain pass of the same code agree on it."""

    function: str
    file: str = ""
    line: int = 0
    repeat: int = 0
    """How often the pass had called that function on that line before."""
    result: int = 0
    """The index among the call's results. A masked mean's total and count follow the mean."""

    @classmethod
    def of_returned(cls, name: str) -> "CallSite":
        """Stands for an entry of the loss's result."""
        return cls("return", name)


class SiteWatch(MaskedMeans):
    """Also shows `note` the tensors that a pass's calls make, each with its `CallSite`."""

    def __init__(
        self,
        divide: Divide,
        note: Callable[[CallSite, torch.Tensor], bool],
        functions: Collection[str] | None = None,
    ) -> None:
        """`note` says if it wanted the tensor. Given `functions`, all other calls pass unseen."""
        super().__init__(divide)
        self._note, self._functions = note, functions
        self._repeats = Counter[tuple[str, str, int]]()
        self._parts_of_mean: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, self._parts_of_mean = getattr(func, "__name__", ""), []
        result = super().__torch_function__(func, types, args, kwargs)
        if self._functions is not None and name not in self._functions:
            return result
        made = [*(result if isinstance(result, tuple | list) else [result]), *self._parts_of_mean]
        # The tracer's markers are calls that no plain pass makes.
        if made and isinstance(made[0], torch.Tensor) and not name.startswith("opaque"):
            call = name, *_caller()
            for index, tensor in enumerate(made):
                if isinstance(tensor, torch.Tensor):
                    self.findings += self._note(CallSite(*call, self._repeats[call], index), tensor)
            self._repeats[call] += 1
        return result

    def _found_mean(self, total: torch.Tensor, count: torch.Tensor, guard: CountGuard) -> None:
        self._parts_of_mean = [total, count]


def _caller() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_name == "__torch_function__" or frame.f_code.co_filename.startswith(_TORCH)
    ):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
