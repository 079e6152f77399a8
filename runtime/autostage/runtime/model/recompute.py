"""Activation recomputation that leaves running statistics as one forward pass would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from autostage.runtime.torch_private import version_of

_LARGE_BYTES = 2**16


@contextmanager
def unchanged(buffers: Sequence[torch.Tensor]) -> Iterator[None]:
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.data.copy_(value)  # Through .data, as autograd may hold the buffer.


def recomputed(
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
    # A write through .data leaves the version as it was, so only masks and packed weights are let go.
    found[:] = [
        (buffer, value, version)
        for buffer, value, version in found
        if buffer.is_floating_point() or buffer.nbytes < _LARGE_BYTES or version_of(buffer) != version
    ]
    return result
