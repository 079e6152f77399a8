"""Replaces attributes for a while. `unittest.mock.patch` takes longer than reading a sample does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Each change is (a module or a class, the name of one of its own attributes, the new value)."""
    originals = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for original in originals:
            setattr(*original)
