"""The searches that `parallelism.placer` chooses between."""

from autostage.placement.placers.dp import Dp
from autostage.placement.placers.interface import Placer
from autostage.placement.placers.learned import Learned

PLACERS: dict[str, Placer] = {placer.name: placer for placer in (Dp(), Learned())}
