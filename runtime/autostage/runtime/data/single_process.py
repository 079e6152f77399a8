"""Shows a data set the one process that it was written for.

One that shards itself by rank or by worker would be sharded a second time by the loader, and lose samples.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

from torch.distributed import distributed_c10d as c10d
from torch.utils.data._utils import worker

from autostage.runtime.user_code.frames import is_user_file
from autostage.runtime.user_code.patching import replaced

_RANKS = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "PMI_RANK"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
)
_SIZES = (
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "PMI_SIZE"),
    *("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_ALONE = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


def hide_launcher_variables() -> None:
    """Sets RANK, WORLD_SIZE and the like to the values of a single process.

    Our ranks do not use them. They come from a shell or a pod template made for another launcher.
    """
    for names, value in ((_RANKS, "0"), (_SIZES, "1")):
        os.environ.update({name: value for name in names if name in os.environ})


def hide_worker() -> None:
    """Makes `get_worker_info` return None in a loader's process."""
    worker._worker_info = None


@contextmanager
def as_one_process() -> Iterator[None]:
    """Makes `torch.distributed` look uninitialised, with rank 0 and size 1, to the user's code.

    It patches what the public functions call, so it also covers names that were imported from them. Other
    callers get true answers, since torch may be saving a checkpoint in another thread.
    """
    world, default_group = type(c10d._world), c10d._get_default_group
    real = vars(world)["default_pg"]

    def world_group(self: Any) -> Any:
        return None if _asked_by_user() else real.fget(self)

    with replaced(
        (world, "default_pg", real.getter(world_group)),
        (c10d, "_get_default_group", lambda: _ALONE if _asked_by_user() else default_group()),
    ):
        yield


def _asked_by_user() -> bool:
    """Whether the caller is the user's code, directly or through torch, as with a DistributedSampler."""
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)
