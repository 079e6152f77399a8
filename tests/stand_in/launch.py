"""Starts processes that have the stand-in."""

import os
from pathlib import Path

from tests.stand_in import build

GPUS = 8
_HERE = Path(__file__).parent


def environment() -> dict[str, str]:
    """The variables that give it to a Python process and to all of its children."""
    build.guard_library()
    build.device_library()
    path = [str(_HERE / "startup"), str(_HERE.parents[1]), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        build.CACHE_VARIABLE: str(build.cache_folder()),
    }
