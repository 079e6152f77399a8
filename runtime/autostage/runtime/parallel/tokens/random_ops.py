"""Gives ranks that hold different parts of a value different random numbers for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.program import arguments
from autostage.runtime.cuda import gpus
from autostage.runtime.distributed.context import ParallelContext


class OwnRandomNumbers:
    """A `Rewrite` that seeds the random ops that a context or tensor group divides.

    The ranks share a generator for the values that they all hold, so each would drop the same units. An op's
    seed is drawn from that generator, which keeps them in step and which recomputation replays.
    """

    def __init__(self, parallel: ParallelContext, by_context: set[fx.Node], by_tensor: set[fx.Node]) -> None:
        self._parallel, self._by_context, self._by_tensor = parallel, by_context, by_tensor

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        parallel, in_context, in_tensor = self._parallel, op in self._by_context, op in self._by_tensor
        if (in_context or in_tensor) and _is_random(op):
            index = (
                in_context * parallel.context_rank * parallel.dims.tensor + in_tensor * parallel.tensor_rank
            )
            copied.target = self._seeded(copied.target, index)
        return copied

    def _seeded(self, target: Any, index: int) -> Callable[..., Any]:
        device, dims = self._parallel.device, self._parallel.dims
        generator = gpus.default_generator(device.index) if device.type == "cuda" else torch.default_generator

        def with_own_seed(*args: Any, **kwargs: Any) -> Any:
            seeds = torch.randint(2**62, (dims.context * dims.tensor,), device="cpu")
            shared = generator.get_state()
            generator.manual_seed(int(seeds[index]))
            try:
                return target(*args, **kwargs)
            finally:
                generator.set_state(shared)

        return with_own_seed


def _is_random(op: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op.target, "tags", ()):
        return False
    given = arguments(op)
    return given.get("train") is not False and given.get("dropout_p", given.get("p")) != 0
