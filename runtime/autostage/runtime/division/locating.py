"""Finds the user's line at which a model without a graph first combines its samples."""

from collections import Counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.user_code import current_user_line


class SizeLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[tuple[str, str, int], tuple[int, int]] = {}
        """Elements read and made, by line, function and repeat."""
        self._repeats = Counter[tuple[str, str]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            call = current_user_line(), getattr(func, "__name__", "")
            read = sum(leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            if not call[1].startswith("new_") and call[1] not in ("to", "type_as"):
                self.sizes[*call, self._repeats[call]] = read, result.numel()
            self._repeats[call] += 1
        return result


def first_combining_line(whole: SizeLog, part: SizeLog, ratio: float) -> str:
    """Where a result stops growing with the batch, or grows faster. `ratio` is that of their samples."""
    for key, (read, made) in whole.sizes.items():
        part_read, part_made = part.sizes.get(key, (read, made))
        if read != part_read and (made == part_made or made >= ratio**2 * part_made > 0):
            return key[0]
    return ""
