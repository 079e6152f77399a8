"""Activation recomputation that leaves running statistics as one forward pass would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autostage.runtime.model.blocks import find_blocks
from autostage.runtime.torch_private import own_buffers, own_parameters, version_of

_LARGE_BYTES = 2**16


@contextmanager
def unchanged(buffers: Sequence[torch.Tensor]) -> Iterator[None]:
    """Restores the buffers' values on exit."""
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.data.copy_(value)  # Through .data, as autograd may hold the buffer.


def _recomputed(
    function: Callable[..., Any], buffers: Sequence[torch.Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, keeping none of its activations. `buffers` are those that it may update.

    The second run finds them as the first one did, and leaves no mark on them.
    """
    found = [(buffer, buffer.clone(), version_of(buffer)) for buffer in buffers]

    @contextmanager
    def as_found() -> Iterator[None]:
        with unchanged([buffer for buffer, _, _ in found]):
            for buffer, value, _ in found:
                buffer.data.copy_(value)
            yield

    result = checkpoint(
        lambda *inputs: function(*inputs, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), as_found()),
    )
    # A write through .data leaves the version as it was, so only masks and packed weights are dropped.
    found[:] = [
        (buffer, value, version)
        for buffer, value, version in found
        if buffer.is_floating_point() or buffer.nbytes < _LARGE_BYTES or version_of(buffer) != version
    ]
    return result


def recompute_blocks(model: Any) -> None:
    """Turns on activation checkpointing for each block of the user's own module."""
    # A Hugging Face model must also switch its key-value cache off, which only it knows how to do.
    if getattr(model, "supports_gradient_checkpointing", False):
        # Newer releases of transformers have renamed it.
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
        for module in model.modules():
            if "_gradient_checkpointing_func" in vars(module):
                vars(module)["_gradient_checkpointing_func"] = partial(_recomputed_forward, module)
        return
    for block in find_blocks(model).values():
        block.forward = partial(_recomputed_forward, block, block.forward)


def _recomputed_forward(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Checkpoints one block.

    The second run finds the buffers, attributes and `requires_grad` flags as the first one did, since the
    pass may have switched adapters in between. What it replaces is undone.
    """
    modules = list(block.modules())
    tables = [*filter(None, map(own_buffers, modules)), *map(vars, modules)]
    flags = [
        (table, name, weight.requires_grad)
        for table in map(own_parameters, modules)
        for name, weight in table.items()
        if weight is not None
    ]
    found, has_run = [dict(table) for table in tables], False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        with ExitStack() as stack:
            for table, held in zip(tables, found, strict=True) if has_run else ():
                stack.callback(table.update, dict(table))
                table.update(held)
            for table, name, flag in flags if has_run else ():
                if (weight := table[name]).requires_grad != flag:
                    stack.callback(weight.requires_grad_(flag).requires_grad_, not flag)
            has_run = True
            return forward(*args, **kwargs)

    return _recomputed(run, list(block.buffers()), *args, **kwargs)
