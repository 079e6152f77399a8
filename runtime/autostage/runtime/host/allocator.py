"""Keeps freed tensors' memory in the process, as the GPU's caching allocator does.

By default glibc hands each large block back to the kernel, and every step then pays a page fault
for each 4 KiB of its activations.
"""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TUNABLES, _THREAD_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count"
_GPU_DRIVER = Path("/dev/nvidiactl")


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def let_freed_blocks_merge() -> None:
    """Turns off glibc's cache of small blocks in the processes started from now on, unless the user set it.

    Aligning a tensor leaves a sliver on either side, which that cache holds as if it were in use. Freed
    neighbours then never merge, a slightly larger tensor fits in none of them, and the heap grows with the
    order of the batches' shapes. With GPUs the cache stays: the tensors are elsewhere, and it speeds up
    each op's dispatch.
    """
    given = os.environ.get(_TUNABLES, "")
    if _THREAD_CACHE not in given and not _GPU_DRIVER.exists():
        os.environ[_TUNABLES] = f"{given}:{_THREAD_CACHE}=0".removeprefix(":")
