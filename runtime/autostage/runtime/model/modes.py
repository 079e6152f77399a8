"""Decides which modules train in eval mode: those that the factory left so, unless `from_pretrained` did."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from unittest.mock import patch

from torch import nn

from autostage.runtime.user_code.frames import is_installed, is_user_file

ModeCalls = list[tuple[nn.Module, bool]]
_KEPT = "_autostage_keeps_modes"


def keep_modes(model: nn.Module) -> None:
    """Says that the model trains in the modes that it has, as another library's loop would leave them."""
    vars(model)[_KEPT] = True


def keeps_modes(model: nn.Module) -> bool:
    return _KEPT in vars(model)


@contextmanager
def recording_mode_calls() -> Iterator[ModeCalls]:
    """Records the user's own calls of `train` and `eval`. A module's flag does not say who set it."""
    calls: ModeCalls = []
    train, depth = nn.Module.train, 0

    def recorded(module: nn.Module, mode: bool = True) -> nn.Module:
        nonlocal depth
        if depth == 0 and _is_users_call(sys._getframe(1)):
            calls.append((module, mode))
        depth += 1
        try:
            return train(module, mode)
        finally:
            depth -= 1

    with patch.object(nn.Module, "train", recorded):
        yield calls


def _is_users_call(frame: FrameType) -> bool:
    while (
        frame.f_back and frame.f_code.co_name in ("train", "eval") and "self" in frame.f_code.co_varnames[:1]
    ):
        frame = frame.f_back
    return is_user_file(frame.f_code.co_filename) and not is_installed(frame.f_code.co_filename)


def settle_modes(model: nn.Module, pretrained: Iterable[nn.Module], calls: ModeCalls) -> None:
    """Sets the modes for training.

    A `pretrained` part with weights to train leaves eval mode, unless the user has picked what trains.
    """
    if keeps_modes(model):
        return
    if model.training and type(model).train is not nn.Module.train:
        # Such a method keeps parts in eval mode, and counts on a training loop to call it.
        in_eval_mode = [module for module in model.modules() if not module.training]
        model.train()
        for module in in_eval_mode:
            module.training = False
    chosen = dict(calls)
    for part in pretrained:
        inner = {
            module: chosen[module] for module in part.modules() if module in chosen and module is not part
        }
        trains_in_part = any(mode and module.training for module, mode in inner.items())
        if part.training or trains_in_part or not any(weight.requires_grad for weight in part.parameters()):
            continue
        part.train()
        for module, mode in inner.items():
            if not mode:
                module.eval()
