"""Keeps deep calls from mapping and unmapping memory.

CPython holds frames in chunks of 16 KiB, and gives a chunk back to the system as soon as it is empty. A loop
whose calls cross a chunk's end pays two system calls and a page fault for each. Under the tracer every op
is about a hundred frames deep, and crosses several.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SLOTS = 2**16
"""A frame of this many slots gets a chunk of twice as many, and the frames above it use the rest."""


def with_room_for_frames(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return wraps(function)(call)
