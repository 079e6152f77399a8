"""Where an optimizer keeps what it has learnt about each weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autostage.api.errors import UserError
from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.user_code import plain_values

_SEPARATOR = "::"
"""In a slot's name, it separates a table other than `state` from the key. A bare value has no key."""


class OptimizerState:
    """Reads and writes an optimizer's state for each weight, as checkpoints need it.

    That covers `state`, the states of optimizers that it wraps, and any attribute that maps weights to
    values.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def slots(self, weight: torch.Tensor) -> list[tuple[str, Any]]:
        """Returns the weight's state as (name, value) pairs, under names that do not depend on the plan."""
        found: dict[str, Any] = {}
        for path, table in self._tables().items():
            entry, prefix = table.get(weight, {}), f"{path}{_SEPARATOR}"
            if type(entry) is not dict:
                own = {prefix: entry}
            else:
                own = {f"{prefix * (path != 'state')}{key}": value for key, value in entry.items()}
            # Other tables may also hold what the factory makes again, such as each weight's module.
            is_state = path.rpartition(".")[2] == "state"
            found |= {slot: value for slot, value in own.items() if is_state or _can_be_saved(value)}
        return sorted(found.items())

    def put(self, weight: torch.Tensor, slot: str, value: Any) -> None:
        path, separator, key = slot.partition(_SEPARATOR)
        path, key = (path, key) if separator else ("state", slot)
        *wrapped, last = path.split(".")
        owner: Any = self._optimizer
        for name in wrapped:
            owner = getattr(owner, name, None)
        if owner is None:  # The code has changed since.
            return
        if (table := getattr(owner, last, None)) is None:  # Its first step would have made it.
            setattr(owner, last, table := {})
        if key:
            table.setdefault(weight, {})[key] = value
        else:
            table[weight] = value

    def require_savable(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, weight in weights.items():
            for slot, value in self.slots(weight):
                if not isinstance(value, torch.Tensor):
                    serialised(f"optimizer/{name}/{slot}", value)

    def loose_tensors(self) -> str | None:
        """The name of a place with tensors that cannot be matched to their weights, such as a list."""
        optimizer, tables = self._optimizer, {id(table) for table in self._tables().values()}
        places = [*vars(optimizer).items(), *named_state(optimizer).items()]
        places += [item for group in optimizer.param_groups for item in group.items()]
        others = (item for item in places if item[0] != "param_groups" and id(item[1]) not in tables)
        return next((name for name, value in others if holds_tensors(value)), None)

    def _tables(self) -> dict[str, Any]:
        by_identity: dict[int, tuple[str, Any]] = {}
        for path, table in _tables_of(self._optimizer, "", set()):
            by_identity.setdefault(id(table), (path, table))
        return dict(by_identity.values())


def named_state(optimizer: Optimizer) -> dict[str, Any]:
    """What `state` holds under a name instead of a weight, as a counter of steps may be."""
    state: Mapping[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def holds_tensors(value: Any) -> bool:
    """Whether the value holds a tensor other than single numbers and the weights themselves."""
    return any(type(leaf) is torch.Tensor and leaf.numel() > 1 for leaf in tree_leaves(value))


def serialised(key: str, value: Any) -> bytes:
    try:
        return plain_values.dumps(value)
    except plain_values.NotPlain as error:
        raise UserError(
            f"{key} cannot be saved: {error}; keep only tensors, numbers, strings, and containers or "
            "plain objects of them in the optimizer's state",
            "InvalidEntrypoint",
        ) from None


def _tables_of(optimizer: Optimizer, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    seen.add(id(optimizer))
    yield f"{prefix}state", optimizer.state
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer) and id(value) not in seen:
            yield from _tables_of(value, f"{prefix}{name}.", seen)
        elif isinstance(value, dict) and isinstance(next(iter(value), None), nn.Parameter):
            yield f"{prefix}{name}", value


def _can_be_saved(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not isinstance(value, nn.Parameter)
    try:
        plain_values.dumps(value)
    except plain_values.NotPlain:
        return False
    return True
