"""What `torch.compile` needs of the machine, found out without compiling anything."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from autostage.runtime.cuda import gpus


def _cpp_compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def missing_tool(on_cpu: bool) -> str | None:
    """Returns the name of a tool that `torch.compile` needs and the machine lacks, or None."""
    if on_cpu and not shutil.which(_cpp_compiler()):
        return f"a C++ compiler ({_cpp_compiler()})"
    if not on_cpu and not find_spec("triton"):
        return "the triton package"
    if not on_cpu and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "a C compiler (gcc)"
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or "")
    return None if any(Path(folder, "Python.h").exists() for folder in folders) else "Python's C headers"


def lacks_tools(on_cpu: bool) -> bool:
    """Whether the tracer can tell that the ranks, which have its image, will be unable to compile.

    A torch without CUDA is not what a GPU job will run on, as when it is planned on a laptop. Then, as with
    the card's own limits, the ranks find out, and run eagerly if they must.
    """
    return (on_cpu or torch.version.cuda is not None) and missing_tool(on_cpu) is not None


def describe_target(device: torch.device) -> list[str]:
    """Describes the machine for a cache key.

    Compiled code suits only the CPU that built it, which torch's own keys leave out.
    """
    words = [torch.__version__, sys.version, platform.machine()]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        words += sorted({line for line in lines if line.startswith(("flags", "Features"))})
    with suppress(OSError):
        words.append(subprocess.run([_cpp_compiler(), "--version"], capture_output=True, text=True).stdout)
    return [*words, gpus.name(device.index)] if device.type == "cuda" else words
