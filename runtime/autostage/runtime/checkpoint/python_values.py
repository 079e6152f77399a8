"""The part of a checkpoint that is not tensors.

It holds the scheduler's state, the model's extra state, and what training has changed in the optimizer, in
the model's attributes and in the variables of the job's code. Of the last three only changes are restored, so
a setting that the user has since edited takes effect.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from autostage.api.documents.plan import Plan
from autostage.runtime.checkpoint.formats.lr_scheduler import load_scheduler_state, plain_scheduler_state
from autostage.runtime.checkpoint.variables import Variables, code_in, is_data
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.optim.known_optimizers import reaches_model, step_hooks
from autostage.runtime.optim.state import holds_tensors, named_state
from autostage.runtime.optim.update import WeightUpdate
from autostage.runtime.torch_private import MODULE_REGISTRIES, NON_PERSISTENT_BUFFERS
from autostage.runtime.tracer.describe import NO_GRAPH_FINGERPRINT
from autostage.runtime.user_code import plain_values
from autostage.runtime.weights import extra_state

_Key = tuple[int | str | None, Any]
"""A group's index, a module's path, None for the optimizer, or one of the two below; and a name in it."""
_STATE, _VARIABLES = "<state>", "<variables>"


class PythonValues:
    """Dumps and restores a run's Python state, by comparing it with the state before the first step."""

    def __init__(
        self, model: nn.Module, plan: Plan, update: WeightUpdate, loss: Any, data: Sequence[SampleStream]
    ) -> None:
        """Records the initial values, so it must run before the first step."""
        traced = plan.fingerprint != NO_GRAPH_FINGERPRINT  # Then a pass changes nothing in Python.
        self._holds_all_weights = len(plan.stages) * plan.tensor * plan.expert == 1 and not plan.sharded
        self._reads_weights = update.reads_weights
        """The optimizer's factory looks at the weights, so on a resume it chooses other settings."""
        self._optimizer, self._scheduler = optimizer, scheduler = update.optimizer, update.scheduler
        # Besides a pass, hooks and a scheduler's functions may change the model's attributes or a variable.
        roots: dict[str, Any] = {f"hook {index}": hook for index, hook in enumerate(step_hooks(optimizer))}
        if scheduler:
            held = vars(scheduler).items()
            roots |= {f"scheduler/{name}": value for name, value in held if not is_data(value)}
            roots["scheduler"] = type(scheduler)
        is_steady = traced and not reaches_model(list(roots.values()), model)
        self._model, self._modules = model, {} if is_steady else dict(model.named_modules())
        roots |= {} if traced else {"loss": loss, **code_in(model)}
        self._variables = Variables(roots, [optimizer, scheduler, *model.modules()], data)
        self._initial = {key: digest for key, _, digest in self._values()}
        self._initial_schedule = plain_values.dumps(self._schedule())

    def after_step(self) -> None:
        self._variables.after_step()

    def dump(self, local: LocalState) -> bytes | None:
        """Every rank calls this, and rank 0 gets the result."""
        extra = extra_state.gather(self._model, local)
        if local.parallel.rank:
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
        flags = self._variables.flags()
        return plain_values.dumps({**schedules, "changed": changed, "flags": flags, "extra": extra})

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
            elif owner == _STATE:
                self._optimizer.state[name] = value
            elif owner in self._modules:
                setattr(self._modules[owner], name, value)
        extra_state.restore(self._model, stored["extra"])
        if self._scheduler:
            self._load_schedule(self._scheduler, stored["schedule"] if same_schedule else None, step)
        variables = {name: value for (owner, name), value in stored["changed"].items() if owner == _VARIABLES}
        self._variables.restore(variables, stored.get("flags", {}))

    def _load_schedule(self, scheduler: LRScheduler, stored: Any, step: int) -> None:
        if stored is not None:
            load_scheduler_state(scheduler, stored)
        elif not isinstance(scheduler, ReduceLROnPlateau):
            # The schedule has changed, as a cosine does with more steps, so fast-forward the new one.
            with warnings.catch_warnings(action="ignore"):
                for _ in range(step):
                    scheduler.step()

    def _schedule(self) -> Any:
        return plain_scheduler_state(self._scheduler.state_dict()) if self._scheduler else None

    def _values(self) -> Iterator[tuple[_Key, Any, bytes]]:
        """Yields each value that can be stored, with its key and its digest."""
        for key, value in self._candidates():
            with suppress(plain_values.NotPlain):
                if is_data(value):
                    yield key, value, hashlib.sha256(plain_values.dumps(value)).digest()

    def _candidates(self) -> Iterator[tuple[_Key, Any]]:
        for index, group in enumerate(self._optimizer.param_groups):
            for name, value in group.items():
                if name not in ("params", "param_names", "fused"):
                    yield (index, name), value
        for owner, values in ((None, vars(self._optimizer)), (_STATE, named_state(self._optimizer))):
            for name, value in values.items():
                # Such tensors belong to this rank's weights, and must not be loaded on other ranks.
                if name not in ("state", "param_groups", "defaults") and (
                    self._holds_all_weights or not holds_tensors(value)
                ):
                    yield (owner, name), value
        for place, value in self._variables.values():
            if self._holds_all_weights or not holds_tensors(value):
                yield (_VARIABLES, place), value
        for path, module in self._modules.items():
            for name, value in vars(module).items():
                if name not in MODULE_REGISTRIES or name == NON_PERSISTENT_BUFFERS:
                    yield (path, name), value


def _in_place(live: Any, stored: Any) -> Any:
    """Copies into the live tensors, which may be views of the weights or of each other."""
    if isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor) and live.shape == stored.shape:
        return live.copy_(stored)
    if type(live) is type(stored) is list and len(live) == len(stored):
        return list(map(_in_place, live, stored))
    return stored


def _on_host(value: Any) -> bytes:
    """Serialises a value with its tensors on the host, so that their device does not affect a comparison."""
    return plain_values.dumps(plain_values.loads(plain_values.dumps(value)))
