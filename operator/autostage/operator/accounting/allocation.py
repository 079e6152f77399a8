"""The devices that a job has or could have. Nodes are indices into the node table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Amounts = NDArray[np.float64]
"""GPUs, cores and bytes of host memory, in the last dimension."""


DevicesByNode = Mapping[int, int]
"""A number of devices for each node index."""


class SizeOption(NamedTuple):
    """A size at which a job could run, and its step time there."""

    devices: int
    step_seconds: float
    nodes: NDArray[np.bool_] | None = None
    """A mask of the nodes with the GPU type for which this holds. None for any mix."""


@dataclass(frozen=True)
class Allocation:
    """The devices of one gang on each node, and its step time on them."""

    devices_by_node: DevicesByNode
    step_seconds: float
    taken: Mapping[int, Amounts] | None = field(default=None, compare=False)
    """What its pods really request on each node, where that is known."""

    @cached_property
    def devices(self) -> int:
        return sum(self.devices_by_node.values())
