"""Notices a pass that ranks or pairs its samples, which a few samples' numbers may not show.

A limit on the rank may bind only in a larger batch, and a hinge on pairs only after some training.
"""

from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from autostage.runtime.model.masked_means import user_lines

_DIMENSION_AT = {"topk": 2, "kthvalue": 2, "cumsum": 1}
_BROADCASTING_LOSSES = {"margin_ranking_loss", "triplet_margin_loss", "huber_loss", "l1_loss"}


class RankingLog(TorchFunctionMode):
    """Logs the shapes of a pass's ranking ops and square results, which may compare samples."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[tuple[tuple[int, ...], str], int] = {}
        """The length of the ranked dimension, by call site."""
        self.squares: dict[tuple[tuple[int, ...], str, str], tuple[int, ...]] = {}
        """The shapes with two equal dimensions, by call site and function."""
        self._logged_before = WeakTensorKeyDictionary()
        """For each result of one element, how many lengths and squares had been logged."""

    def forget_after(self, loss: torch.Tensor) -> None:
        """Drops the sites that were first reached once the loss was made. They can only serve its values."""
        lengths, squares = self._logged_before.get(loss, (None, None))
        self.lengths = dict(islice(self.lengths.items(), lengths))
        self.squares = dict(islice(self.squares.items(), squares))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DIMENSION_AT and args and isinstance(args[0], torch.Tensor) and args[0].ndim:
            at = _DIMENSION_AT[name]
            length = args[0].shape[args[at] if len(args) > at else kwargs.get("dim", -1)]
            # A running sum of one vector gives offsets. That of a table gives each token's place in a queue.
            if name != "cumsum" or args[0].numel() > length:
                self.lengths[user_lines()] = length
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            shape = tuple(result.shape)
            if name in _BROADCASTING_LOSSES:
                shape = tuple(
                    torch.broadcast_shapes(*(arg.shape for arg in args[:2] if torch.is_tensor(arg)))
                )
            if any(size > 1 and shape.count(size) > 1 for size in shape):
                self.squares[*user_lines(), name] = shape
            if result.numel() == 1 and not (args and result is args[0] and not name.endswith("_")):
                self._logged_before[result] = len(self.lengths), len(self.squares)
        return result


def pairing_of_samples(whole: RankingLog, part: RankingLog, sizes: tuple[int, int]) -> str | None:
    """Says where two dimensions both follow the number of samples. `sizes` are the two passes' numbers."""
    for site, shape in whole.squares.items():
        pairs = zip(shape, part.squares.get(site, ()), strict=False)
        if sum(large * sizes[1] == small * sizes[0] for large, small in pairs) > 1:
            return f"samples are compared or mixed with each other{site[1]}"
    return None


def ranking_of_samples(whole: RankingLog, part: RankingLog) -> str | None:
    """Says where the length of a ranked dimension follows the number of samples."""
    for site, length in whole.lengths.items():
        if part.lengths.get(site, length) != length:
            return f"samples are ranked against each other{site[1]}"
    return None
