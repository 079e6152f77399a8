"""Puts off the configs that differ from another only in how their ranks share an op's tokens.

Each such way needs a `Chain` of its own, and changes a plan far less than its degrees do. So a large search
first compares degrees with one way each, and then tries the other ways on the degrees that did best.
"""

from collections.abc import Callable, Sequence

from autostage.api.dims import ParallelDims
from autostage.placement.config.parallel_config import ParallelConfig

MANY_CONFIGS = 2000
"""A search of more takes short cuts."""
_BEST_DEGREES = 2


def leading_and_variants(
    configs: Sequence[ParallelConfig],
) -> tuple[Sequence[ParallelConfig], list[ParallelConfig]]:
    """Divides the configs into those to search first and the rest."""
    if len(configs) <= MANY_CONFIGS:
        return configs, []
    leading: dict[ParallelDims, tuple[bool, bool]] = {}
    for config in configs:
        leading[config.dims] = min(_way(config), leading.get(config.dims, (True, True)))
    return (
        [config for config in configs if _way(config) == leading[config.dims]],
        [config for config in configs if _way(config) != leading[config.dims]],
    )


def variants_of(best: Sequence[ParallelConfig], variants: Sequence[ParallelConfig]) -> list[ParallelConfig]:
    """Returns the `variants` of the first few of the `best` configs that have any, for either choice."""

    def first(has_choice: Callable[[ParallelDims], bool]) -> list[ParallelDims]:
        return list(dict.fromkeys(config.dims for config in best if has_choice(config.dims)))[:_BEST_DEGREES]

    chosen = {*first(lambda dims: dims.tensor > 1), *first(lambda dims: dims.context > 1)}
    return [config for config in variants if config.dims in chosen]


def _way(config: ParallelConfig) -> tuple[bool, bool]:
    """The least is the one that leads: sequence parallelism, and an exchange over heads."""
    return not config.sequence, config.context_exchange == "ring"
