"""How much faster than a plainer plan each plan must be, to be worth its devices and its risks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from autostage.api.resources.job import PodLayout
from autostage.placement.search.candidate import Candidate, Split
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Layout

DEVICE_EXPONENT = 0.14
"""Twice the devices must be 10% faster."""
RIVAL_DEVICE_EXPONENT = 0.03
"""A split by hand sets the pace even if twice the devices make it only 2% faster."""
_UNTRAINED_STAGE = 1.25
"""A stage with nothing to train is accepted only to save this much."""
_EMPTY_STAGE = 10.0
"""A tiny model would run fastest with no weights on its other stages, but whoever pins them wants a split."""
_TECHNIQUE = 1.02
BRANCHING = 1.03
_SHARED_POD = 1.05
_NODE_EXPONENT = 0.002


def of_cuts(candidate: Candidate, positions: Sequence[int]) -> float:
    chain, chunks = candidate.chain, list(zip(candidate.stage_of, pairwise(positions), strict=True))
    for counted, factor in ((chain.holding, _EMPTY_STAGE), (chain.training, _UNTRAINED_STAGE)):
        if len({stage for stage, (a, b) in chunks if counted[b] > counted[a]}) < candidate.shape.stages:
            return factor if candidate.shape.stages > 1 else 1.0
    return 1.0


@dataclass(frozen=True)
class Preference:
    pod_layout: PodLayout

    def of_shape(self, shape: Shape) -> float:
        techniques = (shape.stages > 1) + (shape.tensor > 1) + shape.sharded + (shape.schedule != "1f1b")
        return float(shape.devices**DEVICE_EXPONENT * _TECHNIQUE**techniques)

    def of_layout(self, layout: Layout) -> float:
        return float(len(layout.ranks_on) ** _NODE_EXPONENT * self._of_pods(layout))

    def score(self, split: Split) -> float:
        candidate = split.candidate
        factor = self.of_shape(candidate.shape) * self.of_layout(candidate.layout)
        factor *= BRANCHING if split.sources else 1
        return split.step_seconds * factor * of_cuts(split.candidate, split.positions)

    def rival_score(self, split: Split) -> float:
        """For splits by hand, whose author minds neither their techniques nor, much, their devices."""
        shape = split.candidate.shape
        factor = shape.devices**RIVAL_DEVICE_EXPONENT
        factor *= self._of_pods(split.candidate.layout) * of_cuts(split.candidate, split.positions)
        return float(split.step_seconds * factor)

    def choose(self, splits: Sequence[Split], by_hand: Sequence[Split]) -> Split | None:
        """The best score among those that are no slower than the best split by hand."""
        pace = min(by_hand, key=self.rival_score).step_seconds if by_hand else float("inf")
        fast_enough = (split for split in (*splits, *by_hand) if split.step_seconds <= pace)
        return min(fast_enough, key=self.score, default=None)

    def _of_pods(self, layout: Layout) -> float:
        return _SHARED_POD if layout.shares_pods and self.pod_layout == "Auto" else 1.0
