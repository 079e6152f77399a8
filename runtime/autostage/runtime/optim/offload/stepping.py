"""Steps an optimizer whose state is in host memory, for a few weights at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from autostage.runtime.optim.known_optimizers import hooks_around_step, is_elementwise, without_hooks
from autostage.runtime.optim.local_update import LocalUpdate
from autostage.runtime.optim.offload.host_memory import HostTensors
from autostage.runtime.optim.offload.streaming import Copies, StateStreams, Stored, WeightPart
from autostage.runtime.optim.state import OptimizerState
from autostage.runtime.tensor_io.pieces import local_tensor


class OffloadedOptimizer:
    """Takes an optimizer's steps, and between them leaves host tensors in its state.

    Those are plain tensors, shaped as this rank's shard. Single numbers, such as a count of steps, stay where
    they are. `why_no_offload` says which optimizers may be stepped in this way.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, host: HostTensors, streams: StateStreams) -> None:
        self._optimizer, self._state = optimizer, OptimizerState(optimizer)
        self._host, self._streams = host, streams
        self._is_elementwise = is_elementwise(optimizer)
        for weight in self._weights():  # Adagrad, for one, has state before its first step.
            self._on_host(weight)

    def reserve(
        self, weight: torch.Tensor, slot: str, like: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Returns the host tensor for one slot of a weight's state."""
        return self._host.reserve((id(weight), slot), like, dtype)

    def step(self) -> None:
        """The user's hooks run once, and see the whole groups."""
        optimizer, weights = self._optimizer, self._weights()
        before, after = (
            [hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), LocalUpdate)]
            for hooks in hooks_around_step(optimizer)
        )
        call: tuple[Any, Any] = (optimizer,), {}
        for hook in before:
            call = hook(optimizer, *call) or call
        if self._is_elementwise:
            weights = [weight for weight in weights if weight.grad is not None]
        # Every run of a weight's elements starts from the state as it is now.
        found = {weight: self._on_host(weight) for weight in weights}
        may_cut = {weight: self._may_cut(weight, slots) for weight, slots in found.items()}

        def stored(part: WeightPart) -> Stored:
            slots = found[part.weight].items()
            return {slot: part.of(value) for slot, value in slots if self._is_ours(part.weight, slot, value)}

        with without_hooks(optimizer):
            self._streams.run(may_cut, stored, partial(self._step_batch, found, call))
        for hook in after:
            hook(optimizer, *call)

    def _on_host(self, weight: torch.Tensor) -> dict[str, Any]:
        """Returns the weight's state, once what a factory, a hook or a scheduler put there is moved."""
        slots = dict(self._state.slots(weight))
        for slot, given in slots.items():
            value, held = local_tensor(given) if torch.is_tensor(given) else given, self._held(weight, slot)
            if given is not held and (
                self._is_movable(value) or (held is not None and is_plain_array(value))
            ):
                slots[slot] = self.reserve(weight, slot, value).copy_(value)
                self._state.put(weight, slot, slots[slot])
        return slots

    def _step_batch(
        self,
        found: dict[torch.Tensor, dict[str, Any]],
        call: tuple[Any, Any],
        batch: list[WeightPart],
        fetched: list[Stored],
    ) -> Copies:
        optimizer, shown = self._optimizer, {part.weight: self._shown(part) for part in batch}
        for part, on_device in zip(batch, fetched, strict=True):
            self._lend(shown[part.weight], part, found[part.weight], on_device)
        with _only(optimizer, shown):
            optimizer.step(*call[0][1:], **call[1])
        return [copy for part in batch for copy in self._take_back(shown[part.weight], part)]

    def _shown(self, part: WeightPart) -> torch.Tensor:
        """Returns what the optimizer steps: a plain view of the part, if it cannot tell the difference."""
        if not self._is_elementwise:
            return part.weight
        assert part.weight.grad is not None
        view = part.of(local_tensor(part.weight))
        view.grad = part.of(local_tensor(part.weight.grad))
        return view

    def _lend(self, shown: torch.Tensor, part: WeightPart, slots: dict[str, Any], on_device: Stored) -> None:
        for slot, value in slots.items():
            if slot in on_device:
                self._state.put(shown, slot, on_device.pop(slot))
            elif shown is not part.weight:  # Each run counts the step for itself.
                is_shared = part.elements is not None and torch.is_tensor(value)
                self._state.put(shown, slot, value.clone() if is_shared else value)

    def _take_back(self, shown: torch.Tensor, part: WeightPart) -> Copies:
        copies, slots = Copies(), self._state.slots(shown)
        if shown is not part.weight:
            self._optimizer.state.pop(shown, None)
        for slot, value in slots:
            if self._is_movable(value):
                like = value if part.elements is None else local_tensor(part.weight)
                host = self.reserve(part.weight, slot, like, value.dtype)
                copies.append((part.of(host), value))
                self._state.put(part.weight, slot, host)
            elif shown is not part.weight:
                self._state.put(part.weight, slot, value)
        return copies

    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

    def _held(self, weight: torch.Tensor, slot: str) -> torch.Tensor | None:
        return self._host.get((id(weight), slot))

    def _is_ours(self, weight: torch.Tensor, slot: str, value: Any) -> bool:
        return value is not None and value is self._held(weight, slot)

    def _is_movable(self, value: Any) -> bool:
        return is_plain_array(value) and value.device == self._host.device

    def _may_cut(self, weight: torch.Tensor, slots: dict[str, Any]) -> bool:
        arrays = [v for v in (weight, weight.grad, *slots.values()) if torch.is_tensor(v) and v.ndim]
        return self._is_elementwise and all(
            array.layout == torch.strided and local_tensor(array).is_contiguous() for array in arrays
        )


def is_plain_array(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.ndim > 0


@contextmanager
def _only(optimizer: torch.optim.Optimizer, shown: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Leaves only these weights in the groups, each replaced by what is shown for it."""
    lists = [
        (held, list(held), list(group["params"]), key == "params")
        for group in optimizer.param_groups
        for key in ("params", "param_names")
        if (held := group.get(key)) is not None
    ]
    for held, items, weights, are_weights in lists:  # In place, since an optimizer may hold the list.
        pairs = zip(items, weights, strict=True)
        held[:] = [shown[weight] if are_weights else item for item, weight in pairs if weight in shown]
    try:
        yield
    finally:
        for held, items, _, _ in lists:
            held[:] = items
