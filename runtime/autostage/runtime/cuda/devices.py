"""Finds and replaces the GPU that a torch call names, and copies host tensors to a GPU."""

from typing import Any

import torch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def send_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a host tensor to `device`, without waiting for the work that the GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def names_gpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return _is_gpu(kwargs.get("device")) or (_takes_device(func, args) and _is_gpu(args[_position(func)]))


def with_gpus_replaced(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> Arguments:
    """Returns the arguments of a call that `names_gpu`, with `device` in place of that GPU."""
    if "device" in kwargs:
        return args, {**kwargs, "device": device}
    at = _position(func)
    return (*args[:at], device, *args[at + 1 :]), kwargs


def _takes_device(func: Any, args: tuple[Any, ...]) -> bool:
    return getattr(func, "__name__", "") in ("to", "_parse_to") and len(args) > _position(func)


def _position(func: Any) -> int:
    """Returns the index of the device argument, in `Tensor.to` or in the `_parse_to` of `Module.to`."""
    return int(func.__name__ == "to")


def _is_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))
