"""Describes the GPUs. A child process asks, so that this one holds no memory on them."""

import json
import platform
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from autostage.api.errors import UserError
from benchmarks.gpu.processes import ROOT


@dataclass(frozen=True)
class Machine:
    """The GPUs and the software that the results were measured with."""

    card: str
    cards: int
    free_bytes: int
    python: str
    torch: str
    cuda: str | None
    """None on the stand-in."""
    missing_for_compile: str | None


def inspect(environment: Mapping[str, str]) -> Machine:
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise UserError(done.stderr.strip().rpartition("\n")[2])
    return Machine(**json.loads(done.stdout.splitlines()[-1]))


def _here() -> Machine:
    import torch

    from autostage.runtime.compile.toolchain import missing_tool

    if torch.__version__ < "2.11":
        sys.exit(f"torch 2.11 or newer is needed, and {sys.executable} has {torch.__version__}")
    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no GPU; name a Python with a CUDA build of torch with PYTHON=, "
            "or try the steps on stand-in GPUs with GPU_ARGS=--stand-in"
        )
    return Machine(
        card=torch.cuda.get_device_name(),
        cards=torch.cuda.device_count(),
        free_bytes=torch.cuda.mem_get_info()[0],
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        missing_for_compile=missing_tool(on_cpu=False),
    )


if __name__ == "__main__":
    print(json.dumps(asdict(_here())))
