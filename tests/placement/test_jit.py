"""Where a planner finds its loops compiled."""

import importlib.util
import math
import os
import sys

import numba

from autostage.placement.jit import Kernel


def test_a_read_only_cache_is_used_while_the_source_is_the_same(tmp_path, monkeypatch):
    source = tmp_path / "loops.py"

    def run(formula, cache_dir):
        source.write_text(f"def loop(x):\n    return {formula}\n")
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache_dir))
        spec = importlib.util.spec_from_file_location("loops", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "loops", module)  # numba imports it to load cached code.
        spec.loader.exec_module(module)
        kernel = Kernel(module.loop)
        return kernel(math.inf, 3), kernel._compiled.stats.cache_hits.total()

    assert run("x + 1", "") == (4, 0)
    assert run("x + 1", tmp_path / "empty on purpose") == (4, 0)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root can write to a folder of any mode.
    assert run("x + 1", tmp_path / "pod") == (4, 1)
    assert run("x + 100", tmp_path / "later pod") == (103, 0)
