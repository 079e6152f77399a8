"""Leaves out the work of an export whose result no `Program` reads, and which grows with the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import fx

from autostage.runtime import torch_private_export as private

_LARGE_GRAPH_NODES = 500


@contextmanager
def without_unused_work() -> Iterator[None]:
    with _late_code_generation(), private.without_tensor_meta():
        yield


@contextmanager
def _late_code_generation() -> Iterator[None]:
    """Writes a large graph's Python code only if it is called. Export does so after each of its passes."""
    recompile = fx.GraphModule.recompile

    def forward(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        recompile(module)
        return module.forward(*args, **kwargs)

    def recompile_if_small(module: fx.GraphModule) -> Any:
        if len(module.graph.nodes) < _LARGE_GRAPH_NODES:
            return recompile(module)
        type(module).forward = forward  # Each has a class of its own.
        return None

    with patch.object(fx.GraphModule, "recompile", recompile_if_small):
        yield
