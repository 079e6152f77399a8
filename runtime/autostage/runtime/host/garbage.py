"""Keeps Python's garbage collector from going through a growing graph again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_COLLECTIONS_PER_FULL = 1000


@contextmanager
def few_full_collections() -> Iterator[None]:
    """For work that makes many lasting objects. Short-lived garbage is collected as usual."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _YOUNG_COLLECTIONS_PER_FULL)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
