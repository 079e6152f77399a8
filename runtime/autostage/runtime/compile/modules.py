"""Compiles the blocks of the user's own module, for plans that cannot run its traced graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autostage.runtime.compile.compiler import CompiledFunction, Compiler
from autostage.runtime.model.blocks import find_blocks
from autostage.runtime.model.masked_means import MaskedMeans
from autostage.runtime.torch_private import function_mode, tree_leaves, without_function_mode


def compile_blocks(compiler: Compiler, model: nn.Module, weighs_means: Callable[[], bool]) -> None:
    """Replaces each block's `forward` with a compiled one.

    FSDP's hooks and recomputation go around each block's `forward`, and so stay outside of its code.
    """
    for name, block in (find_blocks(model) or {"the model": model}).items():
        block.forward = _Forward(compiler, name, block.forward, weighs_means)


class _Forward:
    """A block's `forward`, compiled unless the block may take part in a mean over labels.

    `MaskedMeans` cannot see into compiled code, so it must first have watched the block and found no mean.
    """

    def __init__(
        self, compiler: Compiler, name: str, forward: Callable[..., Any], weighs_means: Callable[[], bool]
    ) -> None:
        self._compiler, self._name, self._eager = compiler, name, forward
        self._compiled = CompiledFunction(compiler, name, forward)
        self._weighs_means = weighs_means
        self._has_means: bool | None = None
        self._compiles: bool | None = None
        self.__wrapped__ = forward  # for code that reads its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        means = function_mode(MaskedMeans)
        if self._compiles is None and torch.is_grad_enabled():
            # Once and for all, since a recomputed pass runs without the mode and must take the same way.
            self._compiles = self._has_means is False or not self._weighs_means()
            if not self._compiles:
                self._compiler.note(f"{self._name} runs eagerly: it may take part in a mean over labels")
        if self._compiles and torch.is_grad_enabled():
            with without_function_mode(means):
                return self._compiled(*args, **kwargs)
        if means is None:
            return self._eager(*args, **kwargs)
        before = means.findings
        result = self._eager(*args, **kwargs)
        given = any(map(means.follows, tree_leaves((args, kwargs))))
        self._has_means = bool(self._has_means) or given or means.findings > before
        return result
