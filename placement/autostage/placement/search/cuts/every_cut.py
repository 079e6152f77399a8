"""Branch and bound over all the cuts of one candidate."""

from collections.abc import Callable, Iterator

import numpy as np

from autostage.placement.candidates.candidate import Candidate
from autostage.placement.costs.timing import seconds_of


def promising_cuts(candidate: Candidate, limit_seconds: Callable[[], float]) -> Iterator[list[int]]:
    """Yields all the cuts whose step could be under the limit, which may fall meanwhile."""
    chain, config = candidate.chain, candidate.config
    if config.chunks == 1:
        yield [0, chain.atoms]
        return
    everywhere = np.arange(chain.atoms + 1)
    borders = [everywhere[:1], *[everywhere] * (config.chunks - 1), everywhere[-1:]]
    drains = not config.traits.splits_backward
    busy, delays = [], []
    for chunk, stage in enumerate(candidate.stage_of):
        hardware, starts, stops = candidate.stage_hardware[stage], borders[chunk][:, None], borders[chunk + 1]
        stats = chain.stats_table(
            chunk == 0, chunk == config.chunks - 1, hardware.device, config.micro_batch_size
        )
        passes, step = seconds_of(chain, stats, config, hardware, bool(config.recompute))
        own = config.microbatches * (passes.forward + passes.backward) + step.update
        # Outputs leave one at a time, and the stage's gradient exchange may outlast the pipeline.
        sending = config.microbatches * np.maximum(passes.output_transfer, passes.gradient_transfer)
        works = chain.working[starts] < chain.working[stops]
        busy.append(np.where(works, own, np.inf))
        alone = np.maximum(np.maximum(own + step.before + step.after, sending), step.overlapped + step.after)
        delay = passes.forward + passes.output_transfer + drains * passes.backward
        delays.append((np.where(works, alone, np.inf), np.broadcast_to(delay, works.shape)))

    # The least that the heaviest of the remaining chunks can take, from each border on.
    rest = [np.zeros(1)]
    for alone, _ in reversed(delays):
        rest.insert(0, np.maximum(alone, rest[0]).min(axis=1))

    def extend(path: list[int], before: float) -> Iterator[list[int]]:
        chunk = len(path) - 1
        if chunk == config.chunks:
            yield [*path[:-1], chain.atoms]
            return
        alone, delay = delays[chunk]
        bounds = np.maximum(np.maximum(before + busy[chunk][path[-1]], alone[path[-1]]), rest[chunk + 1])
        for stop in np.argsort(bounds, kind="stable").tolist():
            if bounds[stop] >= limit_seconds():
                return
            yield from extend([*path, stop], before + delay[path[-1], stop])

    yield from extend([0], 0.0)
