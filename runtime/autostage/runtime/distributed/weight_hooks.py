"""Runs the user's hooks on weights as plain PyTorch does, whatever the plan.

Left to autograd, a hook would see the gradient of one micro-batch on one replica. So it is held back, and
runs once on the step's whole gradient. With `training.microBatchSize` plain PyTorch has a backward pass for
each group, and the hook stays in those.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.torch_private import gradient_hooks, has_gradient_hooks
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.seeding import seed_device, stable_hash


def accumulates_in_groups(settings: TrainingSettings) -> bool:
    return (settings.micro_batch_size or settings.global_batch_size) < settings.global_batch_size


@dataclass
class _DeferredHook:
    """A no-op that takes a hook's place in its table, so that the user's handle still removes it."""

    hook: Callable[[torch.Tensor], Any]

    def __call__(self, _: torch.Tensor) -> None:
        return None


@dataclass
class _MicroBatchHook:
    """Shows a hook one micro-batch's gradient at the scale that plain PyTorch would give it.

    The replicas are averaged later, so until then the gradient is `replicas` times too large.
    """

    hook: Callable[[torch.Tensor], Any]
    replicas: int

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        part = gradient / self.replicas
        result = self.hook(part)
        return (part if result is None else result) * self.replicas


class WeightHooks:
    """Finds the user's gradient hooks before each step, and defers, rescales or refuses them."""

    def __init__(self, model: nn.Module, local: LocalState, settings: TrainingSettings) -> None:
        self._local, self._parallel, self._by_group = local, local.parallel, accumulates_in_groups(settings)
        self._weights = {**dict(model.named_parameters()), **local.parameters}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wraps a step's passes and gradient sums. It looks each time, since hooks may be added late."""
        plan = self._parallel.plan
        is_divided = plan.devices * plan.microbatches > 1
        hooked = [name for name, w in self._weights.items() if has_gradient_hooks(w)] if is_divided else []
        hooked = [name for name in hooked if self._take_over(name)]
        yield
        if hooked and not self._by_group:
            self._run(hooked)

    def _take_over(self, name: str) -> bool:
        """Replaces the user's hooks on a weight, and returns whether any is deferred to the step's end."""
        weight, plan, found = self._weights[name], self._parallel.plan, False
        before, after = gradient_hooks(weight)
        for table in (before, after):
            for key, hook in list(table.items()):
                found |= isinstance(hook, _DeferredHook)
                if _is_ours(hook):
                    continue
                if isinstance(weight, DTensor) or self._local.is_split(name):
                    raise _cannot_run(name, "whole weight", "sharded to false, and tensor and expert to 1")
                if not self._by_group:
                    table[key], found = _DeferredHook(hook), True
                elif plan.dims.splits_model or (table is after and plan.replicas > 1):
                    pins = "stages, replicas, context and tensor to 1"
                    raise _cannot_run(name, "gradients of the groups in their order", pins)
                elif plan.replicas > 1:
                    table[key] = _MicroBatchHook(hook, plan.replicas)
        return found

    @torch.no_grad()
    def _run(self, names: list[str]) -> None:
        parallel, seed = self._parallel, torch.randint(2**31, ())
        if parallel.dims.devices > 1:  # A hook may draw noise, and a weight's copies must stay equal.
            dist.broadcast(seed, group=parallel.host_group, group_src=0)
        for name in reversed(names):
            weight = self._weights[name]
            if name not in self._local.tensors or weight.grad is None:
                continue
            seed_device(stable_hash(int(seed), name), parallel.device)
            before, after = (
                [h.hook for h in t.values() if isinstance(h, _DeferredHook)] for t in gradient_hooks(weight)
            )
            with blame_user(f"a hook on {name}"):
                for hook in before:
                    if (result := hook(weight.grad)) is not None:
                        weight.grad = result if result.is_sparse else weight.grad.to_dense().copy_(result)
                for hook in after:
                    hook(weight)


def drop_weight_hooks(model: nn.Module) -> nn.Module:
    """Removes all gradient hooks, which do not affect an experiment on how a batch may be divided."""
    for weight in model.parameters():
        for table in gradient_hooks(weight):
            table.clear()
    return model


def _is_ours(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("autostage.runtime.")


def _cannot_run(name: str, needs: str, pins: str) -> UserError:
    return UserError(
        f"the hook on {name} needs the {needs}, which no device has under this plan; "
        f"in parallelism, pin {pins}",
        "CannotSplit",
    )
