"""Records in-place ops on a weight, to be run later or never."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.weights.mersenne import advanced

_RANDOM = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)
_BLOCK = 16
"""`normal_` makes this many values at a time."""


@dataclass
class DeferredOp:
    """One recorded initialiser, such as `normal_`, with the random state that it would have started from."""

    func: Any
    geometry: tuple[Any, Any, Any]
    """The sizes, strides and offset of the view that it writes to."""
    args: Any
    kwargs: dict[str, Any]
    random_state: torch.Tensor | None = None

    @staticmethod
    def can_hold(func: Any, args: Any, kwargs: Any) -> bool:
        """Whether the op can be deferred.

        Each element must follow from its own earlier value, or from its place in the random stream.
        """
        if any(isinstance(value, torch.Tensor) for value in tree_leaves((args[1:], kwargs))):
            return False
        if func in _RANDOM:
            view = args[0]
            return view.is_contiguous() and view.numel() >= 2 * _BLOCK and _is_predictable(func, view.dtype)
        return torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in ("fill_", "zero_")

    @classmethod
    def skip(cls, func: Any, args: Any, kwargs: Any) -> "DeferredOp":
        """Records the op without running it, and advances the generator as the op would have."""
        view = args[0]
        op = cls(func, (view.shape, view.stride(), view.storage_offset()), args[1:], kwargs)
        if func in _RANDOM:
            generator = kwargs.get("generator") or torch.default_generator
            op.random_state = generator.get_state()
            generator.set_state(advanced(op.random_state, _words(func, view.dtype, view.numel())))
        return op

    def run(self, weight: torch.Tensor, needed: range | None = None) -> None:
        """Runs the op. It may skip drawing the elements outside the `needed` range of the weight's memory."""
        view = weight.as_strided(*self.geometry)
        if self.random_state is None:
            self.func(view, *self.args, **self.kwargs)
            return
        start, stop = 0, view.numel()
        if needed is not None and view.numel() == weight.numel():
            start = min(needed.start, stop - 2 * _BLOCK) // _BLOCK * _BLOCK
            if needed.stop < stop - 2 * _BLOCK:
                stop = needed.stop // _BLOCK * _BLOCK + _BLOCK
        generator = torch.Generator()
        generator.set_state(advanced(self.random_state, _words(self.func, view.dtype, start)))
        self.func(view.view(-1)[start:stop], *self.args, **{**self.kwargs, "generator": generator})


def _words(func: Any, dtype: torch.dtype, count: int) -> int:
    """How many 32-bit words the op draws for this many elements."""
    if func is torch.ops.aten.normal_.default and count % _BLOCK:
        count += _BLOCK  # The last block is made again.
    return count * (2 if dtype == torch.float64 else 1)


@cache
def _is_predictable(func: Any, dtype: torch.dtype) -> bool:
    """Tests whether this torch build draws as `_words` assumes, since torch promises nothing about it."""
    for count in (4096, 4099):
        generator = torch.Generator().manual_seed(count)
        before, (whole, tail) = generator.get_state(), torch.empty(2, count, dtype=dtype, device="cpu")
        func(whole, generator=generator)
        if not generator.get_state().equal(advanced(before, _words(func, dtype, count))):
            return False
        generator.set_state(advanced(before, _words(func, dtype, _BLOCK)))
        if not func(tail[_BLOCK:], generator=generator).equal(whole[_BLOCK:]):
            return False
    return True
