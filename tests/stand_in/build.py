"""Compiles the C++ in native/ against the installed torch, once for each version of either."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE_VARIABLE = "STAND_IN_CACHE"
"""Names the folder of built libraries for a process with another home, such as a pod's."""

_NATIVE = Path(__file__).with_name("native")


class NoStandIn(RuntimeError):
    """This machine lacks something that the stand-in needs."""


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "autostage", "stand-in"))


def guard_library() -> Path:
    return _library("guard", ["guard.h", "guard.cpp"])


def device_library() -> Path:
    """It needs the guard's symbols."""
    if runpy.run_path(str(_torch_folder() / "version.py"))["cuda"]:
        raise NoStandIn(
            "the stand-in needs a CPU-only build of torch, and this one has CUDA's own kernels; "
            "install torch from https://download.pytorch.org/whl/cpu"
        )
    sources = [file.name for file in [*_NATIVE.glob("*.h"), *_NATIVE.glob("*.cpp")]]
    return _library("device", sorted(set(sources) - {"guard.cpp"}))


def _library(name: str, sources: list[str]) -> Path:
    """Returns the shared library of these sources. Nothing is written if it is in the cache."""
    files = [_NATIVE / source for source in sources]
    inputs = [_torch_folder() / "version.py", Path(__file__), *files]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()[:16]
    target = cache_folder() / f"{name}-{digest}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _build([file for file in files if file.suffix == ".cpp"], target)
    return target


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def _build(units: list[Path], target: Path) -> None:
    torch = _torch_folder()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        # As one unit, since nearly all of the time goes to torch's headers.
        whole, linked = Path(scratch, "whole.cpp"), Path(scratch, target.name)
        whole.write_text("".join(f'#include "{unit}"\n' for unit in units))
        # No run path: the library binds to the torch that is loaded, so environments can share it.
        roots = (torch, sys.prefix)  # conda keeps torch's headers and libraries under the latter.
        paths = [flag for root in roots for flag in (f"-I{root}/include", f"-L{root}/lib")]
        _compiler(
            "-std=c++20", "-O1", "-fPIC", "-shared", *paths, whole, "-o", linked, "-ltorch_cpu", "-lc10"
        )
        linked.rename(target)


def _compiler(*arguments: str | Path) -> None:
    compiler = os.environ.get("CXX", "g++")
    try:
        subprocess.run([compiler, *arguments], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise NoStandIn(f"the stand-in needs a C++ compiler; install {compiler}, or set CXX") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the stand-in does not compile against this torch:\n{error.stderr}") from None
