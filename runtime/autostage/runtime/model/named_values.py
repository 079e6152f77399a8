"""Sorts what a loss returns beside itself into numbers to log and tensors with a row for each sample."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from autostage.api.errors import UserError

MAX_VALUES, MAX_NAME_LENGTH = 64, 100


def numbers_of_result(result: Any, samples: int | None, giver: str = "the loss") -> dict[str, Any]:
    """Returns the entries that are one real number. It raises if they are too many, or a name is too long.

    In a pass of one sample, a tensor of shape (1,) may be that sample's row, and does not count.
    """
    found = {name: value for name, value in _entries(result) if _is_number(value, samples)}
    if len(found) > MAX_VALUES:
        raise UserError(
            f"{giver} returns {len(found):,} values to log, and a job may have {MAX_VALUES}; return fewer",
            "InvalidLoss",
        )
    for name in found:
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise UserError(
                f"{giver} returns a value whose name has {len(name):,} characters ({name!r:.40}); give it "
                f"between 1 and {MAX_NAME_LENGTH}",
                "InvalidLoss",
            )
    return found


def rows_of_result(result: Any, samples: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors whose first dimension has the size `samples`, which may be symbolic."""
    return {
        name: value
        for name, value in _entries(result)
        # Compared as text, since comparing traced sizes would make the tracer guess.
        if _is_dense(value) and value.ndim and str(value.shape[0]) == str(samples)
    }


def is_single(value: Any) -> bool:
    """Whether the value is a real tensor of one element."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return False
    return all(str(size) == "1" for size in value.shape) and _is_dense(value) and not value.is_complex()


def _entries(result: Any) -> list[tuple[str, Any]]:
    entries = result.items() if isinstance(result, Mapping) else ()
    return [(name, value) for name, value in entries if isinstance(name, str) and name != "loss"]


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _is_number(value: Any, samples: int | None) -> bool:
    if isinstance(value, torch.Tensor):
        return is_single(value) and (not value.ndim or samples != 1)
    if isinstance(value, np.ndarray):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | np.bool_ | torch.SymInt | torch.SymFloat | torch.SymBool)
