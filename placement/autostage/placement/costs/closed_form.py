"""A chunk's effect on the step in closed form, for searches that cannot simulate each choice."""

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.ranges import Amount
from autostage.placement.costs.stage_hardware import StageHardware
from autostage.placement.costs.timing import seconds_of, wire_seconds
from autostage.placement.simulation.simulator import ChunkSeconds, StageSeconds


def outside_passes(chunk: ChunkSeconds, stage: StageSeconds) -> Amount:
    """Returns the time that a step takes beside a stage's passes, if nothing else uses its links."""
    return stage.before + np.maximum(stage.overlapped - chunk.backward, 0) + stage.after + stage.update


def waiting(passes: Amount, round_trip: Amount, slack: float) -> Amount:
    """Returns how long each micro-batch waits for transfers at either end of a cut.

    In a full pipeline, 2 + `slack` micro-batches circle between two neighbouring stages.
    """
    return (np.maximum(round_trip - slack * passes, 0) if slack else round_trip) / (2 + slack)


def load_seconds(
    chain: Chain,
    stats: ChunkStats,
    config: ParallelConfig,
    hardware: StageHardware,
    rung: Amount,
    slack: tuple[int, int] = (0, 0),
) -> Amount:
    """Returns a chunk's load, the time that the cuts balance. `slack` is that of its entry and its exit."""
    chunk, stage = seconds_of(chain, stats, config, hardware, rung)
    passes, built_in = chunk.forward + chunk.backward, config.traits.spare_microbatches
    entry = (
        wire_seconds(hardware.device, hardware.entry_link, stats.entry.output_bytes) + chunk.gradient_transfer
    )
    exit = (
        wire_seconds(hardware.device, hardware.exit_link, stats.exit.gradient_bytes) + chunk.output_transfer
    )
    pace = passes + waiting(passes, entry, built_in + slack[0]) + waiting(passes, exit, built_in + slack[1])
    # However many micro-batches are in flight, a link carries one at a time.
    pace = np.maximum(pace, np.maximum(entry, exit) / 2)
    return config.microbatches * pace + entry + outside_passes(chunk, stage)
