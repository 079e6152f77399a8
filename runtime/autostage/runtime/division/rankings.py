"""Notices a pass that ranks its samples. A limit on the rank may bind only in a larger batch."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autostage.runtime.masked_means import user_lines

_DIMENSION_AT = {"topk": 2, "kthvalue": 2, "cumsum": 1}


class Rankings(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[tuple[tuple[int, ...], str], int] = {}
        """Of the dimension that is ranked, by call site."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DIMENSION_AT and args and isinstance(args[0], torch.Tensor) and args[0].ndim:
            at = _DIMENSION_AT[name]
            length = args[0].shape[args[at] if len(args) > at else kwargs.get("dim", -1)]
            # A running sum of one vector gives offsets. That of a table gives each token's place in a queue.
            if name != "cumsum" or args[0].numel() > length:
                self.lengths[user_lines()] = length
        return func(*args, **kwargs)


def ranking_of_samples(whole: Rankings, part: Rankings) -> str | None:
    for site, length in whole.lengths.items():
        if part.lengths.get(site, length) != length:
            return f"samples are ranked against each other{site[1]}"
    return None
