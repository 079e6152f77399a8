"""Matches the GPUs that CUDA offers with NVML's record, and orders a pod's ranks over them."""

from collections.abc import Callable, Sequence

from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.api.hardware.gpus import NodeGpus, is_uniform, rank_order
from autostage.runtime.topology.nvml import read_gpus


def among(node: NodeGpus, cuda_uuids: Sequence[str]) -> NodeGpus | None:
    """Returns these GPUs' record, in NVML's order, or None unless each is a whole GPU of `node`."""
    wanted = {_bare(uuid) for uuid in cuda_uuids}
    found = [index for index, gpu in enumerate(node.gpus) if not gpu.mig and _bare(gpu.uuid or "") in wanted]
    return node.only(found) if found and len(found) == len(cuda_uuids) else None


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def ordered_gpus(ranks: int, cuda_uuids: Callable[[], Sequence[str]]) -> str | None:
    """A CUDA_VISIBLE_DEVICES in which neighbours are well linked. None leaves the order as it was given."""
    if ranks < 2:
        return None
    try:
        node = read_gpus()
        # Asking CUDA takes seconds, so it is asked only if the order can matter.
        visible = None if is_uniform(node.grades()) else among(node, cuda_uuids())
    except UserError as error:
        if error.reason == STOPPED:
            raise
        return None
    if visible is None or len(visible.gpus) < ranks:
        return None
    return ",".join(visible.gpus[index].uuid or "" for index in rank_order(visible.grades(), ranks))
