"""The weight gradients that a backward pass leaves for its W pass."""

from collections.abc import Callable

import torch


class DeferredGradients:
    """Work that adds to the gradients of `weights`. Each piece frees its operands once it has run."""

    def __init__(self) -> None:
        self.weights: set[torch.Tensor] = set()
        self._work: list[Callable[[], None]] = []

    def add(self, weight: torch.Tensor, work: Callable[[], None]) -> None:
        self.weights.add(weight)
        self._work.append(work)

    def run(self) -> None:
        while self._work:
            self._work.pop()()
