"""Scores splits: more devices and more techniques must make a plan enough faster to be worth them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import get_args

from autostage.api.resources.job import PodLayout, ShardLevel
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.mapping.device_mapping import DeviceMapping

DEVICE_EXPONENT = 0.14
"""Twice the devices must be 10% faster."""
BASELINE_DEVICE_EXPONENT = 0.03
"""A baseline takes twice the devices even if that makes it only 2% faster."""
_UNTRAINED_STAGE = 1.25
"""A stage with nothing to train is accepted only to save this much."""
_EMPTY_STAGE = 10.0
"""A tiny model would run fastest with no weights on its other stages, but whoever pins them wants a split."""
_TECHNIQUE = 1.02
"""The factor for each way of dividing the model, for sharding, and for a schedule other than 1F1B."""
_DETAIL = 1.005
"""The factor for each step away from a technique's plainest form."""
_SHARD_LEVELS = get_args(ShardLevel)
BRANCHING = 1.03
"""The factor for chunks that form a graph rather than a chain."""
_SHARED_POD = 1.05
"""The factor for several stages in one pod, unless the job asks for that."""
_NODE_EXPONENT = 0.002
"""Of two plans that are equally fast, the one on fewer nodes wins."""


def cuts_factor(candidate: Candidate, positions: Sequence[int]) -> float:
    """Returns the factor on the score of cuts that leave a stage without weights, or with none to train."""
    chain, chunks = candidate.chain, list(zip(candidate.stage_of, pairwise(positions), strict=True))
    for counted, factor in ((chain.holding, _EMPTY_STAGE), (chain.training, _UNTRAINED_STAGE)):
        if len({stage for stage, (a, b) in chunks if counted[b] > counted[a]}) < candidate.config.dims.stages:
            return factor if candidate.config.dims.stages > 1 else 1.0
    return 1.0


def _complexity(config: ParallelConfig) -> float:
    """Returns the factor for the techniques that a config uses."""
    model_degrees = sum(degree > 1 for degree in config.dims) - (config.dims.replicas > 1)
    techniques = model_degrees + config.sharded + (config.schedule != "1f1b") + (config.expert > 1)
    techniques += config.sequence
    details = bool(config.shards) + _SHARD_LEVELS.index(config.shard_level)
    details += config.context_exchange == "ring"
    return float(_TECHNIQUE**techniques * _DETAIL**details)


@dataclass(frozen=True)
class Preference:
    """Turns a step time into a score, by factors for what the plan uses. The lowest score wins."""

    pod_layout: PodLayout

    def of_config(self, config: ParallelConfig) -> float:
        return float(config.dims.devices**DEVICE_EXPONENT * _complexity(config))

    def of_mapping(self, mapping: DeviceMapping) -> float:
        return float(len(mapping.ranks_on) ** _NODE_EXPONENT * self._of_pods(mapping))

    def score(self, split: Split) -> float:
        candidate = split.candidate
        factor = self.of_config(candidate.config) * self.of_mapping(candidate.mapping)
        factor *= BRANCHING if split.sources else 1
        return split.step_seconds * factor * cuts_factor(split.candidate, split.positions)

    def baseline_score(self, split: Split) -> float:
        """Scores a baseline as a person would choose one: techniques are free, and devices nearly so."""
        config = split.candidate.config
        factor = config.dims.devices**BASELINE_DEVICE_EXPONENT
        factor *= self._of_pods(split.candidate.mapping) * cuts_factor(split.candidate, split.positions)
        return float(split.step_seconds * factor)

    def choose(self, splits: Sequence[Split], baselines: Sequence[Split]) -> Split | None:
        """Returns the split with the best score among those that are no slower than the best baseline.

        A simpler one may be slower by what one technique must gain.
        """
        baseline = min(baselines, key=self.baseline_score, default=None)

        def is_fast_enough(split: Split) -> bool:
            if baseline is None:
                return True
            is_simpler = _complexity(split.candidate.config) < _complexity(baseline.candidate.config)
            return split.step_seconds <= baseline.step_seconds * (_TECHNIQUE if is_simpler else 1)

        return min(filter(is_fast_enough, (*splits, *baselines)), key=self.score, default=None)

    def _of_pods(self, mapping: DeviceMapping) -> float:
        return _SHARED_POD if mapping.shares_pods and self.pod_layout == "Auto" else 1.0
