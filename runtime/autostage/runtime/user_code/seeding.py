"""Random streams derived from the job's seed and a position in the run.

Because each step and each sample is seeded afresh, the seed and the step number are the whole
random state of a checkpoint, and no stream depends on what another rank drew.
"""

import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from autostage.runtime.user_code.patching import replaced
from autostage.runtime.user_code.references import is_job_module

_UNSEEDED = "_autostage_unseeded"
_seed_python, _seed_instance = random.seed, random.Random.seed
_entropy = [0, 0]
"""The last seed, and how many generators have been seeded from it."""


def stable_hash(*parts: object) -> int:
    """Returns a 32-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator; cheap enough to call for each sample."""
    _entropy[:] = seed, 0
    _seed_python(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_device(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded_entropy() -> Iterator[None]:
    """Seeds generators that are given no seed from the job's, so that they agree in every process.

    A library's `random.Random()` is only marked, since libraries also name files with those.
    """
    with replaced(
        (random.Random, "seed", _seed_or_mark),
        (random, "seed", lambda a=None, version=2: _seed_python(_fresh(128) if a is None else a, version)),
        (np.random.bit_generator, "randbits", _fresh),
        (torch, "seed", lambda: torch.default_generator.manual_seed(_fresh(63)).initial_seed()),
    ):
        yield


def _fresh(bits: int) -> int:
    _entropy[1] += 1
    return int.from_bytes(hashlib.blake2b(repr(_entropy).encode()).digest()) % 2**bits


def _seed_or_mark(self: random.Random, a: Any = None, version: int = 2) -> None:
    caller = sys._getframe(1)
    if caller.f_globals is vars(random) and caller.f_back:
        caller = caller.f_back
    if a is None and is_job_module(caller.f_globals):
        a = _fresh(128)
    _seed_instance(self, a, version)
    setattr(self, _UNSEEDED, a is None)


def seed_if_unseeded(generators: Iterable[Any]) -> None:
    """Seeds the generators that `seeded_entropy` has marked, once they are known to make samples."""
    for index, generator in enumerate(generators):
        if getattr(generator, _UNSEEDED, False):
            generator.seed(stable_hash("unseeded", index))
            setattr(generator, _UNSEEDED, False)


class HostRandomState(NamedTuple):
    """The state of the global generators of Python, NumPy and torch on the CPU."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    entropy: tuple[int, ...]

    @classmethod
    def current(cls) -> "HostRandomState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), tuple(_entropy))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        _entropy[:] = self.entropy
