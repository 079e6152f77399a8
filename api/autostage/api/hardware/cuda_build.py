"""Which drivers and GPUs a build of torch runs on."""

import re
from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract

Version = tuple[int, int]

_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
"""The oldest NVIDIA driver for each major release of CUDA. All its minor releases run on that driver."""
_ARCHITECTURE = re.compile(r"(sm|compute)_([0-9]{1,3})([0-9])([af]?)")


def parse_version(text: str | None) -> Version | None:
    """Returns the major and minor number of a version such as `13.0` or `580.95.05`."""
    match = re.match(r"([0-9]{1,5})(?:\.([0-9]{1,5}))?", text or "")
    return (int(match[1]), int(match[2] or 0)) if match else None


class CudaBuild(Contract):
    """The CUDA release and GPU architectures that a torch was built for.

    A fact that is unknown, of the build or of a node, rules no node out.
    """

    version: Annotated[str, Field(max_length=20)] | None = None
    architectures: list[str] = []

    def driver_problem(self, driver: str | None, driver_cuda: str | None) -> str | None:
        """Returns why the driver cannot run this build, or None. `driver_cuda` is the newest CUDA that the
        driver supports, as `nvidia-smi` shows it."""
        built, release, known = map(parse_version, (self.version, driver, driver_cuda))
        if built is None:
            return None
        first = _FIRST_DRIVERS.get(built[0])
        too_old = known[0] < built[0] if known else release and first and release[0] < first
        if not too_old:
            return None
        needs = f", which needs {first} or newer" if first else ""
        return (
            f"the NVIDIA driver {driver or f'for CUDA {driver_cuda}'} is too old for CUDA {self.version}"
            f"{needs}; upgrade it, or use a torch that was built for an older CUDA"
        )

    def kernel_problem(self, capability: str | None, driver_cuda: str | None = None) -> str | None:
        """Returns why a GPU of this compute capability, such as `9.0`, cannot run this build, or None."""
        gpu, built, known = map(parse_version, (capability, self.version, driver_cuda))
        codes = list(filter(None, map(_ARCHITECTURE.fullmatch, self.architectures)))
        # Unlike machine code, PTX needs a driver that is as new as the toolkit.
        compiles = not (built and known and known < built)
        if gpu is None or not codes or any(_runs(code, gpu, compiles) for code in codes):
            return None
        older = gpu < min((int(code[2]), int(code[3])) for code in codes)
        return (
            f"torch has no kernels for compute capability {capability}; use one that was built for "
            f"{'an older' if older else 'a newer'} CUDA"
        )


def _runs(code: re.Match[str], gpu: Version, compiles: bool) -> bool:
    kind, target, suffix = code[1], (int(code[2]), int(code[3])), code[4]
    if kind == "compute" and not compiles:
        return False
    if suffix == "a":
        return gpu == target
    return gpu >= target and (gpu[0] == target[0] or (kind == "compute" and not suffix))
