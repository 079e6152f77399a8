"""Makes a pass repeatable sample by sample: no rounding to half precision, and the same noise for all."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from autostage.runtime.torch_private import (
    TorchDispatchMode,
    named_arguments,
    tree_map_only,
    written_arguments,
)

_NUMPY_DRAWS = (
    *("rand", "randn", "random", "random_sample", "normal", "standard_normal", "uniform", "randint"),
    *("binomial", "beta", "exponential"),
)
_RANDOM = random.random
_FILLS = {"normal", "uniform", "exponential", "random", "cauchy", "log_normal", "geometric"}
_FACTORIES = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like"}


_BY_PARAMETERS: dict[str, Callable[..., torch.Tensor]] = {
    "poisson": lambda rate, *_: (rate + 0.7).floor(),
    "_standard_gamma": lambda shape, *_: 0.9 * shape,
    "_sample_dirichlet": lambda weights, *_: weights / weights.sum(-1, keepdim=True),
    "binomial": lambda count, chance, *_: (count * chance + 0.7).floor(),
}


@dataclass
class ScalarDraws:
    """Notices, and can override, single random numbers between 0 and 1, on which a pass may branch."""

    has_drawn: bool = False
    forced: float | None = None
    """The value that every such draw gets, or None to leave them random."""

    def draw(self, drawn: Any) -> Any:
        self.has_drawn = True
        return drawn if self.forced is None else drawn * 0 + self.forced


class RepeatableOps(TorchDispatchMode):
    """Runs ops in one float dtype, and gives each sample the same noise whatever batch it is in.

    To that end, a draw varies only along its last dimension.
    """

    def __init__(
        self, dtype: torch.dtype, on_write: Callable[[torch.Tensor], bool], draws: ScalarDraws
    ) -> None:
        """All floating-point values get `dtype`. `on_write` says whether to skip a write to a tensor."""
        super().__init__()
        self._dtype, self._on_write, self._draws = dtype, on_write, draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        written = [
            target for target in written_arguments(func, args, kwargs) if isinstance(target, torch.Tensor)
        ]
        if any(map(self._on_write, written)):
            return written[0]
        if isinstance(kwargs.get("dtype"), torch.dtype) and kwargs["dtype"].is_floating_point:
            kwargs["dtype"] = self._dtype
        if not (written or func.is_view):
            args = tuple(
                tree_map_only(torch.Tensor, self._widened, a) if type(a) is list else self._widened(a)
                for a in args
            )
        if torch.Tag.nondeterministic_seeded in func.tags:
            drawn = _same_for_all(func, args, kwargs)
            is_single = func.overloadpacket.__name__ == "rand" and drawn.ndim < 2
            return self._draws.draw(drawn) if is_single else drawn
        return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        is_other = (
            isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != self._dtype
        )
        return value.to(self._dtype) if is_other else value


def _same_for_all(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, given = func.overloadpacket.__name__, named_arguments(func, args, kwargs)
    if name.removesuffix("_") == "bernoulli":
        chance = given.get("p", given["self"])
        # With one rate for all it is dropout, and a mask of zeros would hide what comes before it.
        drawn = (
            _row(torch.rand, given["self"]) < chance if isinstance(chance, torch.Tensor) else torch.tensor(1)
        )
        return (given["self"] if name.endswith("_") else torch.empty_like(given["self"])).copy_(drawn)
    if name in _BY_PARAMETERS:
        return _BY_PARAMETERS[name](*args)
    if name == "multinomial":
        return (given["self"] / -_row(torch.rand, given["self"]).log()).topk(given["num_samples"]).indices
    if name == "native_dropout":
        return given["input"].clone(), torch.ones_like(given["input"], dtype=torch.bool)
    if name == "randperm":
        return func(*args, **kwargs).sort().values.roll(1)
    result = func(*args, **kwargs)
    if name == "normal":
        return result.copy_(given["mean"] + given["std"] * _row(torch.randn, result))
    if name.removesuffix("_") in _FILLS:
        return result.copy_(_row(lambda shape: func(result.new_empty(shape), *args[1:], **kwargs), result))
    if name in _FACTORIES:

        def smaller(shape: tuple[int, ...]) -> torch.Tensor:
            resized = (
                result.new_empty(shape) if a is given.get("self") else shape if type(a) is list else a
                for a in args
            )
            return func(*resized, **kwargs)

        return result.copy_(_row(smaller, result))
    return result


def _row(draw: Callable[[tuple[int, ...]], torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        return draw(tuple(like.shape[-1:]) if like.ndim > 1 else ())


@contextmanager
def repeatable_numpy(draws: ScalarDraws) -> Iterator[None]:
    """Gives each sample the same noise from NumPy too, and routes Python's `random` through `draws`."""

    def same_for_all(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        np.random.seed(1)
        drawn = draw(*args, **kwargs)
        if isinstance(drawn, np.ndarray) and drawn.size:
            drawn[...] = drawn[(0,) * max(drawn.ndim - 1, 1)] if drawn.ndim else drawn
        is_single = draw.__name__ in ("rand", "random", "random_sample", "uniform") and np.ndim(drawn) < 2
        return draws.draw(drawn) if is_single and np.all((drawn >= 0) & (drawn < 1)) else drawn

    with ExitStack() as stack:
        stack.enter_context(patch.object(random, "random", lambda: draws.draw(_RANDOM())))
        for name in _NUMPY_DRAWS:
            stack.enter_context(
                patch.object(np.random, name, partial(same_for_all, getattr(np.random, name)))
            )
        yield
