"""The generators and other state that a data set or a collate_fn keeps between calls."""

import copy
import hashlib
import io
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

from autostage.runtime.user_code.generators import (
    GENERATOR_TYPES,
    generator_state,
    seed_generator,
    set_generator_state,
)
from autostage.runtime.user_code.references import (
    ReachableObject,
    codes_in,
    global_names,
    is_job_module,
    namespace_of,
    reachable,
)
from autostage.runtime.user_code.seeding import seed_if_unseeded, stable_hash

_LARGEST_ORDER_BYTES = 2**28
_Restore = Callable[[], object]


class OwnedState:
    """A snapshot of the generators that the roots can reach, and of the state that the job's code holds."""

    def __init__(self, *roots: Any, only_generators: bool = False) -> None:
        found = list(reachable(roots, stop=lambda value: issubclass(type(value), GENERATOR_TYPES)))
        self.generators = [value for value, _ in found if is_owned_generator(value)]
        seed_if_unseeded(self.generators)
        self._states = list(map(generator_state, self.generators))
        self._restores = (
            [] if only_generators else [restore for each in found for restore in _snapshots(each)]
        )
        iterators = [value for value, own in found if own and issubclass(type(value), Iterator)]
        self.has_iterator = bool(iterators)
        """Whether it holds an iterator, such as an open file, which cannot be restored."""
        self.only_files = all(isinstance(iterator, io.IOBase) for iterator in iterators)
        self.digest = hashlib.blake2b(repr(list(map(_plain, self._states))).encode()).hexdigest()
        """A digest of the generators' states."""

    def restore(self) -> None:
        for restore in self._restores:
            restore()
        for generator, state in zip(self.generators, self._states, strict=True):
            set_generator_state(generator, state)

    def reseed(self, seed: int, only: Sequence[Any] | None = None) -> None:
        """Seeds the generators from `seed` and their first states, so the user's own seeds still count."""
        for index, generator in enumerate(self.generators):
            if only is None or any(generator is other for other in only):
                seed_generator(generator, (seed + stable_hash(self.digest, index)) % 2**32)

    def save_generators(self) -> _Restore:
        """Returns a function that restores the generators to their present states."""
        states = list(map(generator_state, self.generators))
        return lambda: list(map(set_generator_state, self.generators, states))


def is_owned_generator(value: Any) -> bool:
    """Whether the value is a seedable generator other than the global ones, which each sample reseeds."""
    shared = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
    kind = type(value)
    has_state = issubclass(kind, GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)
    return has_state and not any(value is other for other in shared)


def _plain(state: Any) -> Any:
    return state.tolist() if isinstance(state, torch.Tensor) else state


def _snapshots(reached: ReachableObject) -> Iterator[_Restore]:
    """Yields functions that restore the object. The copies are shallow, so that samples are not copied."""
    value, own = reached
    kind = type(value)
    if kind is FunctionType and is_job_module(namespace := value.__globals__):
        names = {name for code in codes_in(value.__code__) for name in global_names(code, "STORE_GLOBAL")}
        yield partial(namespace.update, {name: namespace[name] for name in names & namespace.keys()})
    elif is_job_module(namespace_of(kind)) and not issubclass(kind, type):
        with suppress(TypeError):
            yield partial(_refill, vars(value), dict(vars(value)))
    elif own and kind is CellType:
        with suppress(ValueError):
            yield partial(setattr, value, "cell_contents", value.cell_contents)
    elif own and kind in (list, dict, set, deque):
        yield partial(_refill, value, copy.copy(value))
    elif own and _may_be_an_order(value):
        yield partial(_refill_array, value, np.asarray(value).copy())


def _may_be_an_order(value: Any) -> bool:
    """Whether the value may be an array of indices that an epoch shuffles in place. A memory map is not."""
    if type(value) is torch.Tensor:
        whole = value.dtype in (torch.int32, torch.int64) and value.layout == torch.strided and value.is_cpu
    else:
        whole = type(value) is np.ndarray and value.dtype.kind == "i" and value.flags.writeable
    return whole and value.ndim == 1 and value.nbytes <= _LARGEST_ORDER_BYTES


def _refill_array(array: Any, saved: np.ndarray) -> None:
    if not np.array_equal(live := np.asarray(array), saved):
        live[...] = saved


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def same_sample(one: Any, other: Any) -> bool | None:
    """Whether two samples have equal contents, or None if they cannot be compared."""

    def content(sample: Any) -> bytes:
        pickler = _ByValue(file := io.BytesIO())
        pickler.fast = True
        pickler.dump(sample)
        return file.getvalue()

    try:
        return content(one) == content(other)
    except Exception:
        return None


class _ByValue(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Pickles a tensor by its values.

        Its own pickle holds its address, and all the storage that it views.
        """
        if isinstance(value, torch.Tensor):
            return value.detach().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return value.__qualname__ if isinstance(value, type | FunctionType) else None  # Local ones too.
