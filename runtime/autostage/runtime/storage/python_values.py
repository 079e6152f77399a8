"""The part of a checkpoint that is not tensors: the scheduler, the model's extra state, and what training
has changed in the optimizer and in the model's attributes.

Of the last two only changes are restored, so a setting that the user has since edited takes effect.
"""

import hashlib
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from autostage.api.plan import Plan
from autostage.runtime.capture.describe import WHOLE_FINGERPRINT
from autostage.runtime.model import extra_state
from autostage.runtime.parallel.share import Share
from autostage.runtime.shards import plain_values
from autostage.runtime.storage.schedule_state import load_schedule, plain_schedule
from autostage.runtime.torch_private import MODULE_REGISTRIES, NON_PERSISTENT_BUFFERS, tree_leaves

_Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
_Key = tuple[int | str | None, str]
"""A group's index, a module's path or None for the optimizer, and a name in it."""


class PythonValues:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
        reads_weights: bool,
    ) -> None:
        """Call it before the first step."""
        traced = plan.fingerprint != WHOLE_FINGERPRINT  # Then it has no attribute that training changes.
        self._holds_all_weights = plan.runs_module and not plan.sharded
        self._reads_weights = reads_weights
        """The optimizer's factory looks at the weights, so on a resume it chooses other settings."""
        self._model, self._modules = model, {} if traced else dict(model.named_modules())
        self._optimizer, self._scheduler = optimizer, scheduler
        self._initial = {key: digest for key, _, digest in self._values()}
        self._initial_schedule = plain_values.dumps(self._schedule())

    def dump(self, share: Share) -> bytes | None:
        """Every rank calls this, and rank 0 gets the result."""
        extra = extra_state.gather(self._model, share)
        if share.groups.rank:
            return None
        changed = {
            key: value
            for key, value, digest in self._values()
            if digest != self._initial.get(key) or (self._reads_weights and isinstance(key[0], int))
        }
        schedules = {
            "initial_schedule": plain_values.loads(self._initial_schedule),
            "schedule": self._schedule(),
        }
        return plain_values.dumps({**schedules, "changed": changed, "extra": extra})

    def load(self, stored: dict[str, Any], step: int) -> None:
        same_schedule = _on_host(stored["initial_schedule"]) == _on_host(
            plain_values.loads(self._initial_schedule)
        )
        same_schedule |= self._reads_weights
        groups = self._optimizer.param_groups
        for (owner, name), value in stored["changed"].items():
            if isinstance(owner, int):
                if owner < len(groups) and (same_schedule or name not in ("lr", "momentum", "betas")):
                    groups[owner][name] = value
            elif owner is None:
                setattr(self._optimizer, name, _in_place(getattr(self._optimizer, name, None), value))
            elif owner in self._modules:
                setattr(self._modules[owner], name, value)
        extra_state.restore(self._model, stored["extra"])
        if self._scheduler is None:
            return
        if same_schedule:
            load_schedule(self._scheduler, stored["schedule"])
        elif not isinstance(self._scheduler, ReduceLROnPlateau):
            # Such as a cosine over more steps than before: go to where the new schedule would be.
            with warnings.catch_warnings(action="ignore"):
                for _ in range(step):
                    self._scheduler.step()

    def _schedule(self) -> Any:
        return plain_schedule(self._scheduler.state_dict()) if self._scheduler else None

    def _values(self) -> Iterator[tuple[_Key, Any, bytes]]:
        """Each with its digest."""
        for key, value in self._candidates():
            with suppress(plain_values.NotPlain):
                if _is_data(value):
                    yield key, value, hashlib.sha256(plain_values.dumps(value)).digest()

    def _candidates(self) -> Iterator[tuple[_Key, Any]]:
        for index, group in enumerate(self._optimizer.param_groups):
            for name, value in group.items():
                if name not in ("params", "param_names", "fused"):
                    yield (index, name), value
        for name, value in vars(self._optimizer).items():
            # Its own tensors are of this rank's weights, which other ranks must not be given.
            own = self._holds_all_weights or not any(
                isinstance(leaf, torch.Tensor) and leaf.ndim for leaf in tree_leaves(value)
            )
            if name not in ("state", "param_groups", "defaults") and own:
                yield (None, name), value
        for path, module in self._modules.items():
            for name, value in vars(module).items():
                if name not in MODULE_REGISTRIES or name == NON_PERSISTENT_BUFFERS:
                    yield (path, name), value


def _in_place(live: Any, stored: Any) -> Any:
    """An optimizer's tensors may be views, of the weights or of each other."""
    if isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor) and live.shape == stored.shape:
        return live.copy_(stored)
    if type(live) is type(stored) is list and len(live) == len(stored):
        return list(map(_in_place, live, stored))
    return stored


def _on_host(value: Any) -> bytes:
    """So that two values compare equal wherever their tensors are."""
    return plain_values.dumps(plain_values.loads(plain_values.dumps(value)))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_data, value))
    if type(value) is torch.Tensor:
        return not value.requires_grad
    return value is None or isinstance(value, bool | int | float | str | np.ndarray | np.generic | _Generator)
