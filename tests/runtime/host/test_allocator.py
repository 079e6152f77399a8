"""How the heap of a rank on the CPU grows."""

import os
import platform
import subprocess
import sys
from unittest.mock import patch

import pytest

from autostage.runtime.host import allocator

GROWING_TENSORS = """
import ctypes
from autostage.runtime.host.allocator import keep_freed_memory

keep_freed_memory()
library, blocks = ctypes.CDLL(None), (ctypes.c_void_p * 3)()
library.sbrk.restype, library.free.argtypes = ctypes.c_size_t, [ctypes.c_void_p]
start = library.sbrk(0)
for kib in range(1000, 1024):
    for index in range(3):
        library.posix_memalign(ctypes.byref(blocks, 8 * index), 64, kib * 1024)
    for block in blocks:
        library.free(block)
print((library.sbrk(0) - start) / 2**20)
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Where this machine would have a GPU's driver."""
    monkeypatch.setattr(allocator, "_GPU_DRIVER", tmp_path / "driver")
    with patch.dict(os.environ):
        os.environ.pop("GLIBC_TUNABLES", None)
        yield tmp_path / "driver"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_the_heap_stays_as_large_as_one_steps_tensors(driver):
    allocator.let_freed_blocks_merge()
    assert 2.5 < float(subprocess.check_output([sys.executable, "-c", GROWING_TENSORS])) < 3.5


@pytest.mark.parametrize(
    ("given", "has_gpu", "added"),
    [
        ("glibc.malloc.arena_max=2", False, ":glibc.malloc.tcache_count=0"),
        ("glibc.malloc.arena_max=2", True, ""),
        ("glibc.malloc.tcache_count=3", False, ""),
    ],
)
def test_the_users_settings_stay_and_so_does_the_cache_beside_gpus(given, has_gpu, added, driver):
    if has_gpu:
        driver.touch()
    os.environ["GLIBC_TUNABLES"] = given
    allocator.let_freed_blocks_merge()
    assert os.environ["GLIBC_TUNABLES"] == given + added
