"""Keeps what `torch.export` would drop: custom autograd functions and backward hooks.

While tracing, each such call leaves one marker op. Afterwards the marker's target becomes the
user's own Python callable, which a chunk then runs like any other op.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from autostage.runtime import torch_private as private
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.user_code.frames import current_user_line

_traced_results: list[torch.Tensor] = []


@torch.library.custom_op("autostage::opaque", mutates_args=())
def _marker(key: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    raise RuntimeError("a marker op was left in the graph")


@_marker.register_fake
def _like_traced_results(key: int, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    return [torch.empty_like(result) for result in _traced_results]


fx.node.has_side_effect(torch.ops.autostage.opaque.default)  # A hook's marker has no reader.


@dataclass
class OpaqueCalls:
    """Records each custom function or hook as a marker op, and puts the real call back after the export."""

    settings: list[list[Any]] = field(default_factory=list)
    """Each call's arguments that are plain numbers or text, which its marker does not show."""
    _calls: list[Callable[..., list[torch.Tensor]]] = field(default_factory=list)
    _inside: bool = False

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        if private.has_global_backward_hooks():
            raise Uncapturable("a global backward hook is registered")
        with ExitStack() as stack:
            stack.enter_context(private.intercept_autograd_functions(self._autograd_function))
            hook = partial(self._tensor_hook, torch.Tensor.register_hook)
            stack.enter_context(patch.object(torch.Tensor, "register_hook", lambda t, f: hook(t, f)))
            for module in filter(private.has_backward_hooks, model.modules()):
                stack.enter_context(private.intercept_calls(module, partial(self._hooked_module, module)))
            yield

    def restore(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.autostage.opaque.default):
            key, *arguments = node.args
            node.target, node.args = self._calls[key], tuple(arguments)
            node.meta["settings"] = self.settings[key]
            node.meta["writes"] = [arguments[0][index] for index in node.target.writes]

    def mark(self, kind: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Traces `run(*args, **kwargs)` as one op of the given kind."""
        if self._inside:
            raise Uncapturable(
                f"the loss is computed in a custom function or hooked module{current_user_line()}"
            )
        return self._mark(kind, run, run, args, kwargs)

    def _autograd_function(self, cls: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # (function, whether to keep the random state, *inputs)
            if not torch.is_grad_enabled() or any(getattr(a, "requires_grad", False) for a in args[2:]):
                return args[0](*args[2:])
            with torch.no_grad():  # No backward pass reaches it, so its weights get no gradient.
                return args[0](*args[2:])
        # torch's own custom ops go through a generated Function, and are traced as themselves.
        if self._inside or cls.__module__.startswith(("torch._library", "torch.autograd")):
            return apply(*args, **kwargs)
        return self._mark("autograd_function", apply, apply, args, kwargs)

    def _tensor_hook(self, register: Callable[..., Any], tensor: torch.Tensor, hook: Any) -> Any:
        if not self._inside:
            cells = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
            bound = [cells, getattr(hook, "__defaults__", None), getattr(hook, "args", None)]
            if any(
                isinstance(value, private.FakeTensor | torch.SymInt) for value in private.tree_leaves(bound)
            ):
                raise Uncapturable(f"a gradient hook uses a value of the forward pass{current_user_line()}")
            if tensor.is_leaf:
                raise Uncapturable(f"a gradient hook is put on a weight in each pass{current_user_line()}")

            def attach(real: torch.Tensor) -> None:
                if real.requires_grad:
                    real.register_hook(hook)

            self._mark("gradient_hook", lambda _: None, attach, (tensor,), {})
            return RemovableHandle(OrderedDict())
        return register(tensor, hook)

    def _hooked_module(self, module: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return call(*args, **kwargs)
        buffers = dict(module.named_buffers())
        return self._mark(
            "hooked_module",
            lambda state, args, kwargs: call(*args, **kwargs),
            partial(torch.func.functional_call, module),
            ({**buffers, **dict(module.named_parameters())}, args, kwargs),
            {},
            writes=len(buffers),
        )

    def _mark(
        self,
        kind: str,
        trace: Callable[..., Any],
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        writes: int = 0,
    ) -> Any:
        """Traces the call as one marker op.

        `writes` counts the leading tensors that it may change in place.
        """
        leaves, structure = private.tree_flatten((args, kwargs))
        if any(isinstance(leaf, torch.SymFloat | torch.SymBool) for leaf in leaves):
            raise Uncapturable(f"a custom function takes a number read from a tensor{current_user_line()}")
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
        self._inside = True
        try:
            with private.disable_proxy_modes_tracing():
                versions = [private.version_of(tensor) for tensor in tensors[writes:]]
                results, result_structure = private.tree_flatten(trace(*args, **kwargs))
                if versions != [private.version_of(tensor) for tensor in tensors[writes:]]:
                    raise Uncapturable(f"a custom function changes its input in place{current_user_line()}")
            _traced_results[:] = [result for result in results if isinstance(result, torch.Tensor)]
            self.settings.append([leaf for leaf in leaves if isinstance(leaf, int | float | str)])
            self._calls.append(_replayer(kind, run, leaves, structure, writes))
            _traced_results[:] = _traced_results or [tensors[0]]  # An op must return something.
            marked = iter(_marker(len(self._calls) - 1, tensors, sizes))
        finally:
            self._inside = False
        return private.tree_unflatten(
            [next(marked) if isinstance(result, torch.Tensor) else result for result in results],
            result_structure,
        )


def _replayer(kind: str, run: Callable[..., Any], leaves: list[Any], structure: Any, writes: int) -> Any:
    tensor_slot, size_slot = object(), object()
    template = [
        tensor_slot
        if isinstance(leaf, torch.Tensor)
        else size_slot
        if isinstance(leaf, torch.SymInt)
        else leaf
        for leaf in leaves
    ]

    def replay(tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
        next_tensor, next_size = iter(tensors).__next__, iter(sizes).__next__
        filled = [
            next_tensor() if v is tensor_slot else next_size() if v is size_slot else v for v in template
        ]
        args, kwargs = private.tree_unflatten(filled, structure)
        results = [v for v in private.tree_leaves(run(*args, **kwargs)) if isinstance(v, torch.Tensor)]
        return results or [tensors[0]]

    replay.__name__ = replay.__qualname__ = kind
    replay.writes = range(writes)  # type: ignore[attr-defined]
    return replay
