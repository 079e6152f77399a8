"""Moves torch's CPU generator, a Mersenne Twister, ahead without drawing the numbers in between.

The twister is linear over GF(2). So its state after n words is a sum of its next 19,937 states, whose
coefficients are those of x^n modulo its characteristic polynomial. Polynomials are held as integers.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

_WORDS, _MIDDLE, _TWIST, _DEGREE = 624, 397, 0x9908B0DF, 19937
_JUMP_WORDS = _WORDS * 4096
"""The unit of a jump. Stepping through fewer words is quicker than jumping."""
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("key", "u8", _WORDS)])
"""The start of what `torch.Generator.get_state` returns."""


def advanced(state: torch.Tensor, words: int) -> torch.Tensor:
    """Returns a generator's state after it has drawn this many 32-bit words."""
    state = state.clone()
    fields = state.numpy()[: _STATE.itemsize].view(_STATE)[0]
    key, jumps = fields["key"].astype(np.uint32), words - words % _JUMP_WORDS
    twister = _twister(_jumped(key, jumps) if jumps else key, _WORDS + 1 - int(fields["left"]))
    twister.random_raw(words - jumps, output=False)
    reached = twister.state["state"]
    fields["key"], fields["next"], fields["left"] = (
        reached["key"],
        reached["pos"],
        _WORDS + 1 - reached["pos"],
    )
    return state


def _twister(key: np.ndarray, position: int) -> Any:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    return twister


def _jumped(key: np.ndarray, words: int) -> np.ndarray:
    """Returns the key `words` further on.

    It starts one block on, since 31 bits of a freshly seeded block do not follow the recurrence.
    """
    twister, blocks = _twister(key, _WORDS), []
    for _ in range(_DEGREE // _WORDS + 2):
        twister.random_raw(_WORDS, output=False)
        blocks.append(twister.state["state"]["key"])
    states = np.lib.stride_tricks.sliding_window_view(np.concatenate(blocks), _WORDS)
    sums = [np.bitwise_xor.reduce(states[part]) for part in np.array_split(_terms(words - _WORDS), 64)]
    return np.bitwise_xor.reduce(sums)


@lru_cache(maxsize=64)
def _terms(exponent: int) -> np.ndarray:
    """The degrees of the terms of x^exponent, modulo the characteristic polynomial."""
    power, lower_terms = 1, _lower_terms()
    for bit in bin(exponent)[2:]:
        power = int("0".join(bin(power)[2:]), 2) << int(bit)  # A square has its bits spread out.
        while (excess := power.bit_length() - _DEGREE) > 0:
            shift = max(excess - (_DEGREE - lower_terms[-1]), 0)
            top = power >> (_DEGREE + shift)
            multiple = top << _DEGREE
            for degree in lower_terms:
                multiple ^= top << degree
            power ^= multiple << shift
    return np.array(_degrees(power))


@cache
def _lower_terms() -> list[int]:
    """Returns the degrees of the characteristic polynomial's terms, without the highest.

    It applies Horner's rule to the rows of the twist matrix.
    """
    polynomial = 1
    for bit in range(32):
        polynomial = (polynomial << _WORDS) ^ (polynomial << _MIDDLE)
        if bit < 31:  # These come from the following word.
            polynomial >>= 1
        polynomial ^= _TWIST >> bit & 1
    return _degrees(polynomial)[:-1]


def _degrees(polynomial: int) -> list[int]:
    return [degree for degree, bit in enumerate(reversed(bin(polynomial)[2:])) if bit == "1"]
