"""How much memory one rank has used, and how fast its device could compute."""

import resource
import sys
from collections.abc import Iterable

import psutil
import torch

from autostage.api.resources.job import Precision
from autostage.runtime.distributed.local_state import local_values
from autostage.runtime.timing.stopwatch import timed


class PeakMemory:
    """The most memory that a rank's tensors have taken: from the allocator on a GPU, from RSS on a CPU."""

    def __init__(self, device: torch.device, weights: Iterable[torch.Tensor]) -> None:
        """Call it once the weights are loaded. The rest of the RSS is then code and data, and is left out."""
        self._device = device
        self._base_bytes = psutil.Process().memory_info().rss - sum(local_values(w).nbytes for w in weights)

    def bytes(self) -> int:
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated(self._device)
        unit = 1 if sys.platform == "darwin" else 1024
        return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - self._base_bytes, 0)


def cpu_flops_per_second(precision: Precision) -> float:
    """Returns this CPU's peak rate, as the best of a few matrix products. We list no CPU's data sheet."""
    size = 64 * round(6 * torch.get_num_threads() ** (1 / 3))
    matrix = torch.ones(size, size, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    return 2 * size**3 / min(timed(matrix.device, lambda: matrix @ matrix)[0] for _ in range(5))
