"""Tries a compiled function against the eager one, forward and backward, on a call that was recorded."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from autostage.runtime.torch_private import tree_flatten, tree_leaves, tree_unflatten

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.05
"""Relative L2 errors. Compiled code skips the rounding between 16-bit ops, so it differs more there."""
_MORE_MEMORY, _UNCOUNTED_BYTES = 1.02, 2**16
SPARE_BYTES = 2**28
"""How much higher a part may peak than its eager code. Parts peak one at a time, within the plan's margin."""
_TOO_LARGE = "its compiled code would take more memory than is planned"


class _Outcome(NamedTuple):
    results: list[torch.Tensor]
    gradients: list[torch.Tensor | None]
    kept_bytes: tuple[int, int]
    """What is saved for the backward pass, without and with the results, which later ops may save anyway."""
    has_halves: bool


class RecordedCall:
    """A call's arguments and autocast settings. It refers to the tensors, and to none of their history."""

    def __init__(self, arguments: Sequence[Any], device_type: str) -> None:
        leaves, self._structure = tree_flatten(list(arguments))
        detached = {id(leaf): _detached(leaf) for leaf in leaves if torch.is_tensor(leaf)}
        self._leaves = [detached.get(id(leaf), leaf) for leaf in leaves]
        self._positions = [at for at, argument in enumerate(arguments) for _ in tree_leaves(argument)]
        self._is_on_gpu = device_type == "cuda"
        self._autocast = torch.autocast(
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            torch.is_autocast_cache_enabled(),
        )

    def fault(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], written: Collection[int]
    ) -> str | None:
        """Returns why `compiled` cannot stand for `eager`, or None. Both write to the `written` arguments."""
        filled = {id(leaf): _with_values(leaf) for leaf in self._leaves if torch.is_tensor(leaf)}
        leaves = [filled.get(id(leaf), leaf) for leaf in self._leaves]
        expected, actual = (self._run(function, leaves, written) for function in (eager, compiled))
        limit = _HALF_TOLERANCE if expected.has_halves else _TOLERANCE
        if not all(_agree([a], [e], limit) for a, e in zip(actual.results, expected.results, strict=True)):
            return "its compiled code gives other results"
        # Together, since a gradient that should be zero, such as that of a bias before a norm, is all noise.
        if not _agree(actual.gradients, expected.gradients, limit):
            return "its compiled code gives other gradients"
        sizes = zip(actual.kept_bytes, expected.kept_bytes, strict=True)
        if any(own > _MORE_MEMORY * planned + _UNCOUNTED_BYTES for own, planned in sizes):
            return _TOO_LARGE
        del expected, actual
        if self._is_on_gpu:  # in runs of their own, since the first tunes its kernels on copies
            planned, own = (self._peak_bytes(function, leaves, written) for function in (eager, compiled))
            return _TOO_LARGE if own > planned + SPARE_BYTES else None
        return None

    def _peak_bytes(self, function: Callable[..., Any], leaves: list[Any], written: Collection[int]) -> int:
        """It resets the device's peak, so that a trial's does not count as the job's."""
        torch.accelerator.reset_peak_memory_stats()
        self._run(function, leaves, written)
        peak = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        return peak

    def _run(self, function: Callable[..., Any], leaves: list[Any], written: Collection[int]) -> _Outcome:
        sources = list({id(leaf): leaf for leaf in leaves if getattr(leaf, "requires_grad", False)}.values())
        saved: dict[int, int] = {}
        dtypes = set[torch.dtype]()

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.update(_storages([tensor]))
            dtypes.add(tensor.dtype)
            return tensor.detach()

        with torch.enable_grad():
            places = zip(self._positions, leaves, strict=True)
            copies = {
                id(leaf): leaf.clone() for at, leaf in places if at in written and torch.is_tensor(leaf)
            }
            arguments = tree_unflatten([copies.get(id(leaf), leaf) for leaf in leaves], self._structure)
            with self._autocast, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                results = [leaf for leaf in tree_leaves(function(*arguments)) if torch.is_tensor(leaf)]
        weights = _storages([leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]).keys()
        alone, together = (
            sum(size for place, size in kept.items() if place not in weights)
            for kept in (saved, saved | _storages(results))
        )
        roots, gradients = [result for result in results if result.requires_grad], list[Any]()
        if roots:
            torch.manual_seed(0)  # Each step is seeded afresh.
            seeds = [torch.randn(root.shape, dtype=root.dtype, device=root.device) for root in roots]
            gradients = list(torch.autograd.grad(roots, sources, seeds, allow_unused=True))
        results = [result.detach() for result in (*results, *copies.values())]
        dtypes.update(result.dtype for result in results)
        has_halves = torch.bfloat16 in dtypes or torch.float16 in dtypes
        return _Outcome(results, gradients, (alone, together), has_halves)


def sizes_of(arguments: Sequence[Any]) -> Hashable:
    """Returns what a recomputed call is sure to have in common with the first."""
    return tuple(
        (given.shape, given.dtype, given.requires_grad)
        if torch.is_tensor(given)
        else sizes_of(given)
        if isinstance(given, tuple | list)
        else repr(given)
        for given in arguments
    )


def signature(arguments: Sequence[Any]) -> Hashable:
    """Calls with equal signatures get the same compiled code."""
    tensors = filter(torch.is_tensor, tree_leaves(list(arguments)))
    return sizes_of(arguments), *((type(tensor), tensor.stride()) for tensor in tensors)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):  # Compiled code is specific to the class.
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or small random values in place of a gathered weight that has been freed since."""
    if tensor.untyped_storage().nbytes() or not tensor.numel():
        return tensor
    drawn = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    drawn = drawn.normal_(std=0.02) if drawn.is_floating_point() else drawn.zero_()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(drawn, tensor.requires_grad)
    return drawn.requires_grad_(tensor.requires_grad)


def _storages(tensors: Sequence[torch.Tensor]) -> dict[int, int]:
    """Returns the bytes of each storage, by its address."""
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def _agree(actual: Sequence[Any], expected: Sequence[Any], limit: float) -> bool:
    error = size = 0.0
    for own, other in zip(actual, expected, strict=True):
        if own is None or other is None:
            if own is not other:
                return False
        elif (own.shape, own.dtype) != (other.shape, other.dtype):
            return False
        elif own.is_floating_point() or own.is_complex():
            error, size = error + _squared_norm(_bounded(own) - _bounded(other)), size + _squared_norm(other)
        elif int((own != other).sum()) > limit * own.numel():  # Rounding may tip a choice between near ties.
            return False
    return error <= limit**2 * size


def _bounded(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the infinities and the huge numbers of masks comparable."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.float().nan_to_num().clamp_(-1e9, 1e9)


def _squared_norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_bounded(tensor))) ** 2
