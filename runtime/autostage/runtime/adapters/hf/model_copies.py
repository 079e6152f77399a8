"""Makes a model factory of a model that a script has already built."""

import copy
from collections.abc import Callable
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.skeletons import build_skeleton
from autostage.runtime.adapters.hf.unread_models import switched
from autostage.runtime.adapters.hf.unread_weights import UnreadWeight, keep_unread, unread
from autostage.runtime.model.deferred_init import is_deferred, state_tensors
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.torch_private import forward_hooks
from autostage.runtime.weights.loading import WeightFiles


class ModelCopies:
    """Returns a new copy of `original` at each call, in a way that lets a rank build only its share."""

    def __init__(self, original: nn.Module, may_leave_unread: bool = True) -> None:
        for name, weight in original.named_parameters():
            if type(weight) not in (nn.Parameter, UnreadWeight) or weight.is_meta:
                kind = "meta tensor" if weight.is_meta else type(weight).__name__
                raise refused(
                    f"the weight {name}, a {kind},", "load the model without quantization or offloading"
                )
        keep_unread(original)
        self._original = original
        self.folder: Path | None = None
        """Holds the values of the unread weights, which copies then lack: it is `Training.weights`."""
        if may_leave_unread:
            self.folder = self._folder_that_agrees()

    def __call__(self) -> nn.Module:
        constructed: dict[Callable[[], nn.Module], nn.Module] = {}
        memo: dict[int, Any] = {id(buffer): buffer.clone() for buffer in self._original.buffers()}
        for weight in self._original.parameters():
            memo[id(weight)] = copied = self._copy(weight, constructed, memo)
            vars(copied).update({name: mark for name, mark in vars(weight).items() if name != "pending"})
        model = copy.deepcopy(self._original, memo)
        for module in model.modules():
            tables: list[dict[Any, Any]] = [vars(module), *forward_hooks(module)]
            for table in tables:
                table.update({key: _rebound(item, memo) for key, item in table.items()})
        return model

    def _copy(
        self, weight: nn.Parameter, constructed: dict[Any, nn.Module], memo: dict[int, Any]
    ) -> nn.Parameter:
        pending = unread(weight)
        if pending and (construct := pending.origin.construct):
            if construct not in constructed:
                constructed[construct] = construct()
            copied = constructed[construct].get_parameter(pending.origin.name)
            if any(copied is taken for taken in memo.values()):  # The script has copied the model.
                copied = nn.Parameter(copied.detach().clone())
            for dtype in pending.dtypes[1:]:
                copied.data = copied.data.to(dtype)
            copied.requires_grad_(weight.requires_grad)
            return copied
        copied = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
        if not (pending and (self.folder or is_deferred(copied))):
            with torch.no_grad():
                copied.copy_(pending.read() if pending else weight.detach())
        return copied

    def _folder_that_agrees(self) -> Path | None:
        """Returns the folder that the model was loaded from, unless it has changed a weight that is there."""
        tensors = state_tensors(self._original)
        origins = {name: pending.origin for name, tensor in tensors.items() if (pending := unread(tensor))}
        folders = {origin.folder for origin in origins.values()}
        if len(folders) != 1 or (folder := folders.pop()) is None:
            return None
        try:
            with switched(False):
                files = WeightFiles(folder, build_skeleton(self))
        except UserError:
            return None
        for name, tensor in tensors.items():
            if name in origins:
                if name not in files or not name.replace(".base_layer.", ".").endswith(origins[name].name):
                    return None
            elif name in files:
                files.read_into([stored := TensorPiece.whole(name, torch.empty_like(tensor))])
                if not stored.values.equal(tensor):
                    return None
        return folder


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """Points a patched `forward` or a hook at the copy. `deepcopy` leaves closures with the original."""
    if type(value) is MethodType:
        return MethodType(_rebound(value.__func__, memo), memo.get(id(value.__self__), value.__self__))
    if type(value) is not FunctionType or not value.__closure__ or id(value) in memo:
        return (
            memo.get(id(value), value)
            if isinstance(value, nn.Module | nn.Parameter | FunctionType)
            else value
        )
    memo[id(value)] = value  # It may refer to itself.
    cells = tuple(_rebound_cell(cell, memo) for cell in value.__closure__)
    function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    memo[id(value)] = function
    return function


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        held = cell.cell_contents
    except ValueError:
        return cell
    return cell if (rebound := _rebound(held, memo)) is held else CellType(rebound)
