"""Keeps a machine's ranks from running `prepare_data` at once, as Lightning does. It often downloads."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autostage.runtime.user_code.seeding import stable_hash


@contextmanager
def data_lock(writes: bool) -> Iterator[None]:
    """Admits one process that writes, or any that read, among those that run in this folder."""
    name = f"autostage-data-{stable_hash(os.getuid(), Path.cwd())}.lock"
    with Path(tempfile.gettempdir(), name).open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX if writes else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if the hook has forked.
