"""A data-parallel split whose replicas take different numbers of samples."""

from dataclasses import dataclass, replace
from functools import cached_property

from autostage.placement.candidates.candidate import ChunkCost, Split
from autostage.placement.costs.memory import Footprint, usable_bytes
from autostage.placement.hardware.device import Device
from autostage.placement.simulation.simulator import StageSeconds


@dataclass(frozen=True)
class UnevenSplit(Split):
    """A split of one stage with a micro-batch size for each replica. Its config has the smallest of them."""

    @cached_property
    def _of_replicas(self) -> dict[tuple[Device, int], ChunkCost]:
        candidate, chain = self.candidate, self.candidate.chain
        costs = {}
        for device, size in dict.fromkeys(
            zip(candidate.mapping.rank_devices(0), self.replica_sizes, strict=True)
        ):
            hardware = replace(candidate.stage_hardware[0], device=device)
            stats = chain.stats_of_one(0, chain.atoms, device, size)
            costs[device, size] = candidate.cost_at(hardware, stats, self.recompute[0], chunk=0)
        return costs

    @cached_property
    def _costs(self) -> list[ChunkCost]:
        """The replicas wait for each other, so the stage has the worst of each figure."""
        passes, steps, footprints = zip(*self._of_replicas.values(), strict=True)
        slowest = max(passes, key=lambda one: one.forward + one.backward)
        worst = (map(max, zip(*column, strict=True)) for column in (steps, footprints))
        return [ChunkCost(slowest, StageSeconds(*next(worst)), Footprint(*next(worst)))]

    @cached_property
    def fits_devices(self) -> list[bool]:
        costs = self._of_replicas.items()
        return [all(cost.footprint.device_bytes <= usable_bytes(device) for (device, _), cost in costs)]
