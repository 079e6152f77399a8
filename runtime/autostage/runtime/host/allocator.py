"""Keeps freed tensors' memory in the process, as the GPU's caching allocator does.

By default glibc hands each large block back to the kernel, and every step then pays a page fault
for each 4 KiB of its activations.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
