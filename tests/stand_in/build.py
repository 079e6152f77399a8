"""Compiles the C++ in native/ against the installed torch, once for each version of either."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CACHE_VARIABLE = "STAND_IN_CACHE"
"""Names the folder of built libraries for a process with another home, such as a pod's."""

_NATIVE = Path(__file__).with_name("native")


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "autostage", "stand-in"))


def library(name: str, sources: list[str]) -> Path:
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
    flags = ["-std=c++20", "-O1", "-fPIC", f"-I{torch}/include"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, ThreadPoolExecutor() as pool:
        objects = [Path(scratch, f"{unit.stem}.o") for unit in units]
        list(pool.map(lambda unit, output: _compiler(*flags, "-c", unit, "-o", output), units, objects))
        linked = Path(scratch, target.name)
        # No run path: the library binds to the torch that is loaded, so environments can share it.
        _compiler("-shared", *objects, "-o", linked, f"-L{torch}/lib", "-ltorch_cpu", "-lc10")
        linked.rename(target)


def _compiler(*arguments: str | Path) -> None:
    compiler = os.environ.get("CXX", "g++")
    try:
        subprocess.run([compiler, *arguments], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(f"the stand-in needs a C++ compiler; install {compiler}, or set CXX") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the stand-in does not compile against this torch:\n{error.stderr}") from None
