"""A *skeleton* is a model that is never trained. A script's code for the optimizer runs on one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.user_code.seeding import HostRandomState


@contextmanager
def keeping_random_state() -> Iterator[None]:
    state = HostRandomState.current()
    try:
        yield
    finally:
        state.restore()


def build_skeleton(factory: Callable[[], nn.Module]) -> Any:
    """Returns the factory's model without the values of its large weights."""
    with keeping_random_state():
        return build_deferred(factory, 0).model


@contextmanager
def holding(skeleton: nn.Module, named: Sequence[tuple[str, nn.Parameter]]) -> Iterator[dict[int, Any]]:
    """Puts the named parameters in the skeleton for a while. Yields them by the ids of those they replace."""
    given = dict(named)
    replacements = {id(weight): given[name] for name, weight in skeleton.named_parameters()}
    places = [
        (module._parameters, name, weight)
        for module in skeleton.modules()
        for name, weight in module._parameters.items()
        if weight is not None
    ]
    for table, name, weight in places:
        table[name] = replacements[id(weight)]
    try:
        yield replacements
    finally:
        for table, name, weight in places:
            table[name] = weight


def replace_weights(optimizer: torch.optim.Optimizer, replacements: dict[int, Any]) -> None:
    """Corrects the weights that the script took from a list of its own, and not from the modules."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(id(weight), weight) for weight in group["params"]]
