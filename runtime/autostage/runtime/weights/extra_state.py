"""What a model's `state_dict` holds beside dense weights and buffers: extra state and sparse buffers."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.user_code import plain_values
from autostage.runtime.user_code.frames import blame_user

EXTRA_STATE_FILE = "extra_state.json"
"""The file of a saved model with the entries that safetensors cannot hold: all but dense tensors."""
EXTRA_STATE_VERSION = 1


def extra_state_key(module_path: str) -> str:
    return f"{module_path}._extra_state".removeprefix(".")


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that define `get_extra_state`, by their keys in the `state_dict`."""
    return {
        extra_state_key(path): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def sparse_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if not is_dense(buffer)
    }


def stored_extra_state(key: str, module: nn.Module) -> bytes:
    with blame_user(f"{type(module).__name__}.get_extra_state"):
        state = module.get_extra_state()
    try:
        return plain_values.dumps(state)
    except plain_values.NotPlain as error:
        raise UserError(
            f"{key} cannot be saved: {error}; have {type(module).__name__}.get_extra_state return tensors, "
            "numbers, strings, or containers and dataclasses of them",
            "InvalidEntrypoint",
        ) from None


def gather(model: nn.Module, local: LocalState) -> dict[str, Any]:
    """Collects the entries on rank 0, each from the stage that runs its module. Every rank calls this."""
    parallel, modules, buffers = local.parallel, modules_with_extra_state(model), sparse_buffers(model)
    if not modules and not buffers:
        return {}
    own = {}
    if parallel.rank == parallel.dims.rank(parallel.stage):
        own = {k: stored_extra_state(k, m) for k, m in modules.items() if _stage(k, local) == parallel.stage}
        own |= {k: plain_values.dumps(b) for k, b in buffers.items() if _stage(k, local) == parallel.stage}
    parts: list[Any] = [{}] * parallel.plan.devices
    dist.gather_object(own, parts if parallel.rank == 0 else None, group=parallel.host_group, group_dst=0)
    return {key: plain_values.loads(value, parallel.device) for part in parts for key, value in part.items()}


def restore(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """Loads the entries that the model has a place for. It may keep the objects, and change them later."""
    for name, buffer in sparse_buffers(model).items():
        if name in entries:
            stored = entries[name].to(buffer.device)
            stored = stored.to_sparse(layout=buffer.layout) if is_dense(stored) else stored
            (buffer.zero_() if buffer.is_sparse else buffer).resize_as_sparse_(stored).copy_(stored)
    for key, module in modules_with_extra_state(model).items():
        if key in entries and type(module).set_extra_state is not nn.Module.set_extra_state:
            with blame_user(f"{type(module).__name__}.set_extra_state"):
                module.set_extra_state(entries[key])


def _stage(key: str, local: LocalState) -> int:
    """Returns the first stage that holds the tensor, or else one of its module's, or of its children's."""
    if key in local.stages:
        return local.stages[key][0]
    prefix = key.removesuffix("_extra_state")
    inside = [
        (name.count("."), stages[0]) for name, stages in local.stages.items() if name.startswith(prefix)
    ]
    return min(inside, default=(0, 0))[1]
