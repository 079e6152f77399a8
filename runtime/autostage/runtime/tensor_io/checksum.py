"""A tensor's checksum that is the sum of its pieces', however it is cut.

A CRC or a hash needs all the bytes in order, but under another plan a rank reads only some columns of what
another wrote. Here each element's bits are multiplied by a number that depends on its place in the whole
tensor, and all are added modulo 2**64. The ranks add up what they have read, and no byte is read twice.
The multipliers are odd, so one changed word always shows. It is no defence against forgery.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from autostage.runtime.tensor_io.replicated import as_bytes

MODULUS = 2**64
_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32}
_SIGNED_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_RUN = 2**18
"""Multipliers are made this many at a time."""


def checksum(values: torch.Tensor, offsets: Sequence[int]) -> int:
    """Returns the checksum of the piece that starts at `offsets`."""
    if not values.numel():
        return 0
    shape, offsets = list(values.shape), list(offsets)
    if values.itemsize > 4:  # A change in the top bits of a wider word would too often cancel another.
        shape, offsets = [*shape, values.itemsize // 4], [*offsets, 0]
    if not values.is_cpu:
        return _on_device(as_bytes(values), shape, offsets)
    terms: np.ndarray = as_bytes(values).numpy().view(_WORDS[min(values.itemsize, 4)])
    for dimension in reversed(range(len(shape))):
        rows, first = terms.reshape(math.prod(shape[:dimension]), shape[dimension]), offsets[dimension]
        terms = np.zeros(len(rows), np.uint64)
        for start in range(0, shape[dimension], _RUN):
            run = rows[:, start : start + _RUN]
            terms += np.einsum("ij,j->i", run, _multipliers(dimension, first + start, run.shape[1]))
    return int(terms[0])


def _on_device(raw: torch.Tensor, shape: list[int], offsets: list[int]) -> int:
    """Gives the same sum without a copy to the host. torch's signed products wrap around as NumPy's do."""
    word_bytes = len(raw) // math.prod(shape)
    terms = raw.view(_SIGNED_WORDS[word_bytes]).long().bitwise_and_(256**word_bytes - 1).view(shape)
    for dimension in reversed(range(len(shape))):
        multipliers = _multipliers(dimension, offsets[dimension], shape[dimension]).view(np.int64)
        terms = terms.mul_(torch.from_numpy(multipliers).to(terms.device)).sum(-1)
    return int(terms) % MODULUS


def _multipliers(dimension: int, start: int, count: int) -> np.ndarray:
    """SplitMix64 of each position."""
    first = ((dimension + 1) << 48) + start
    mixed = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
