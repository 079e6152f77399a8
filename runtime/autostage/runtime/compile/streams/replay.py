"""Replays a fragment's forward and backward passes as CUDA graphs, which launch all their kernels at once."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import cuda, nn

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.compile.graphs import is_plain
from autostage.runtime.compile.subgraphs import FragmentGraph
from autostage.runtime.model.recompute import unchanged
from autostage.runtime.user_code.frames import summary


def can_replay(fragment: FragmentGraph) -> bool:
    """Whether a CUDA graph can hold the fragment.

    A replay runs no Python, and no op whose sizes depend on the data.
    """
    dataflow = fragment.dataflow
    traced = [node for node in fragment.calls if node in fragment.origins]
    written = (target for node in traced for target in written_inputs(fragment.origins[node]))
    weights = {dataflow.aliases.group(node) for node in dataflow.program.trainable}
    return (
        all(is_plain(fragment, node) for node in traced)
        and any(fragment.origins[node] in dataflow.needs_grad for node in traced)
        and weights.isdisjoint(map(dataflow.aliases.group, written))
    )


class _Pass:
    """A token that lives from a replayed forward pass until its backward pass, or until autograd drops it."""


class _CopyGradients(torch.autograd.Function):
    """Clones gradients, since a graph reuses their memory and autograd would keep that as `.grad`."""

    @staticmethod
    def forward(ctx: Any, token: _Pass, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.token = token
        ctx.set_materialize_grads(False)
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.token = None
        return None, *(None if gradient is None else gradient.clone() for gradient in gradients)


class CudaGraphReplay:
    """Captures a fragment as CUDA graphs on its first call, and replays them for equal arguments.

    The graphs hold one micro-batch's activations. While those are in use, others are launched op by op.
    """

    def __init__(
        self, fragment: FragmentGraph, function: Callable[..., Any], note: Callable[[str], None]
    ) -> None:
        self._function, self._note = function, note
        arguments = [fragment.origins[node] for node in fragment.graph.nodes if node.op == "placeholder"]
        program = fragment.dataflow.program
        self._resident = [node in program.state or node in program.constants for node in arguments]
        self._written = [
            at for at, node in enumerate(arguments) if fragment.dataflow.is_written_from(node, 0)
        ]
        self._graphed: Callable[..., Any] | None = None
        self._signature: list[Any] | None = None
        self._in_flight: Callable[[], _Pass | None] = lambda: None

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        signature = list(map(_describe, arguments, self._resident))
        if self._signature is None:
            self._signature = signature
            try:
                self._graphed = self._capture(arguments)
            except RuntimeError as error:
                self._note(f"its ops are launched one by one, as no CUDA graph took them: {summary(error)}")
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        requiring_grad = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        if self._graphed is None or signature != self._signature or self._in_flight() or not requiring_grad:
            return self._function(*arguments)
        token = _Pass()
        self._in_flight = weakref.ref(token)
        for at, tensor in zip(
            requiring_grad, _CopyGradients.apply(token, *(tensors[i] for i in requiring_grad)), strict=True
        ):
            tensors[at] = tensor
        # The next replay overwrites the outputs, which may still be waiting to be sent.
        return tuple(output.clone() for output in self._graphed(*tensors))

    def _capture(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        places = [at for at, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
        device = arguments[places[0]].device
        template = [None if at in places else argument for at, argument in enumerate(arguments)]
        precision = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

        def of_tensors(*tensors: torch.Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            with torch.autocast(device.type, *precision, cache_enabled=False):
                return self._function(*(given.get(at, other) for at, other in enumerate(template)))

        samples = tuple(_sample(arguments[at], self._resident[at]) for at in places)
        # Capturing runs the passes a few times.
        with (
            unchanged([arguments[at] for at in self._written]),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast(device.type, enabled=False, cache_enabled=False),
            cuda.stream(cuda.current_stream()),  # A capture that fails leaves its own stream current.
        ):
            of_tensors(*samples)  # Compiling and tuning may wait for the GPU.
            _run_without_sync(partial(of_tensors, *samples))
            graphed: Any = cuda.make_graphed_callables(of_tensors, samples, allow_unused_input=True)
        return graphed


def _run_without_sync(run: Callable[[], object]) -> None:
    """Raises if an op synchronises with the GPU. Inside a capture, that would break later CUDA calls too."""
    before = cuda.get_sync_debug_mode()
    cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        cuda.set_sync_debug_mode(before)


def _sample(tensor: torch.Tensor, resident: bool) -> torch.Tensor:
    """Returns the static input to capture with.

    A replay copies each argument into it, unless the two share their memory.
    """
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return (tensor.detach() if resident else tensor.detach().clone()).requires_grad_(tensor.requires_grad)


def _describe(argument: Any, resident: bool) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.shape, argument.dtype, argument.requires_grad, resident and argument.data_ptr()
