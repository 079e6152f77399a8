"""Chooses the device of a torch call, or of a tensor."""

from typing import Any

import torch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def send_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host, without waiting for the work that the GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def names_gpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return _is_gpu(kwargs.get("device")) or (_takes_device(func, args) and _is_gpu(args[_position(func)]))


def with_gpus_replaced(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> Arguments:
    """For a call that `names_gpu`."""
    if "device" in kwargs:
        return args, {**kwargs, "device": device}
    at = _position(func)
    return (*args[:at], device, *args[at + 1 :]), kwargs


def _takes_device(func: Any, args: tuple[Any, ...]) -> bool:
    return getattr(func, "__name__", "") in ("to", "_parse_to") and len(args) > _position(func)


def _position(func: Any) -> int:
    """`Module.to` hands its arguments to `_parse_to` first."""
    return int(func.__name__ == "to")


def _is_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))
