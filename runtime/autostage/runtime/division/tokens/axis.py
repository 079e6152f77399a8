"""Where the tokens of a sequence lie in a traced tensor."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import sympy

Shape = tuple[Any, ...]
"""Numbers, and formulas of the batch's dimensions."""


class TokenAxis(NamedTuple):
    """The dimension of a tensor that holds the tokens.

    It has outer x `tokens` x `inner` elements, as flattening the tokens with the batch makes them.
    """

    dim: int
    length: Any
    """Of the sequence that the ranks divide."""
    inner: Any = 1
    trimmed: tuple[int, int] = (0, 0)
    """How many of its first and last tokens the tensor lacks, as `logits[:, :-1]` lacks one."""

    @property
    def tokens(self) -> Any:
        return self.length - sum(self.trimmed)

    def at(self, dim: int) -> "TokenAxis":
        return TokenAxis(dim, *self[1:])


def same_size(first: Any, second: Any) -> bool:
    return bool(first == second) or quotient(first, second) == 1


@lru_cache(maxsize=4096)
def quotient(size: Any, divisor: Any) -> Any:
    """Returns size / divisor if that is whole for every batch, and else None."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    result, rest = sympy.cancel(size / divisor).as_numer_denom()
    return None if rest != 1 else int(result) if result.is_Integer else result


@lru_cache(maxsize=4096)
def reshaped(axis: TokenAxis, before: Shape, after: Shape) -> TokenAxis | None:
    """Finds the tokens after a reshape, which keeps the distance in memory from one token to the next."""
    stride = axis.inner * math.prod(before[axis.dim + 1 :])
    for dim, size in enumerate(after):
        inner = quotient(stride, math.prod(after[dim + 1 :]))
        if inner is not None and quotient(size, inner * axis.tokens) is not None:
            return TokenAxis(dim, axis.length, inner, axis.trimmed)
    return None
