"""One bf16 copy of each weight for a whole step.

Autocast would make one for each micro-batch, and autograd would keep that until its backward pass.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from autostage.runtime.torch_private import own_parameters, run_when_ready


def copy_key(name: str) -> str:
    """Where a chunk's state has the copy of a weight."""
    return f"{name}/bf16"


def original(weight: torch.Tensor) -> torch.Tensor:
    """The tensor whose `.grad` takes this one's gradient."""
    return getattr(weight, "copy_of", weight)


def rounded_copy(weight: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Returns a copy of the weight in `memory`, through which gradients reach the weight."""
    copy = memory.detach().copy_(weight)
    vars(copy).update(vars(weight), copy_of=weight)
    if copy.requires_grad:
        run_when_ready(copy)  # Or all of a pass's bf16 gradients would wait for its end.
    return copy


class WeightCopies:
    """Makes a step's bf16 copies of some weights. Gradients still accumulate in the originals, in fp32."""

    def __init__(self, names: Iterable[str], in_same_memory: bool = False) -> None:
        """A CUDA graph needs them `in_same_memory` each step. Otherwise they are freed for the update."""
        self.names, self._in_same_memory = list(names), in_same_memory
        self._memory: dict[str, torch.Tensor] = {}

    def make(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns new copies, under their `copy_key`."""
        return {copy_key(name): self._copy(name, state[name]) for name in self.names}

    @contextmanager
    def inside(self, model: nn.Module) -> Iterator[None]:
        """Puts the copies in place of the model's parameters while the block runs."""
        weights = dict(model.named_parameters()) if self.names else {}
        copies = {id(weights[name]): self._copy(name, weights[name]) for name in self.names}
        tables = map(own_parameters, model.modules() if copies else ())
        places = [(table, key, held) for table in tables for key, held in table.items() if id(held) in copies]
        for table, key, weight in places:
            table[key] = copies[id(weight)]
        try:
            yield
        finally:
            for table, key, weight in places:
                table[key] = weight

    def _copy(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        memory = self._memory.get(name)
        if memory is None:
            memory = torch.empty_like(weight, dtype=torch.bfloat16)
            if self._in_same_memory:
                self._memory[name] = memory
        return rounded_copy(weight, memory)
