"""Lets a Hugging Face model that trains in fp32 be saved in the dtypes that it came in."""

from typing import TypeVar

from torch import nn

_Model = TypeVar("_Model", bound=nn.Module)
_MARK = "_autostage_keeps_stored_dtypes"


def keep_stored_dtypes(model: _Model) -> _Model:
    """Has each tensor saved in the dtype that `Training.weights` holds it in. Checkpoints stay exact."""
    vars(model)[_MARK] = True
    return model


def keeps_stored_dtypes(model: nn.Module) -> bool:
    return _MARK in vars(model)
