"""The time, the traffic and the FLOPs of the ops that a chunk runs a second time."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.activations import Table
from autostage.placement.costs.chain import Chain, ChunkStats
from autostage.placement.costs.exchanges import Exchanges
from autostage.placement.costs.ranges import Amount, running_total
from autostage.placement.costs.recomputation.ladder import EVERY_RUNG, Ladder, Rung, row_of
from autostage.placement.costs.recomputation.op_roles import attends, has_products
from autostage.placement.hardware.device import Device

_ATTENTION_BACKWARD = 5 / 4
"""Its kernel computes the scores again, beside the four products that give the gradients."""
_totals: WeakKeyDictionary[Ladder, dict[Hashable, Table]] = WeakKeyDictionary()


def repeated(
    chain: Chain, stats: ChunkStats, config: ParallelConfig, device: Device, rung: Amount
) -> ChunkStats:
    """Returns `stats` with the forward pass of only the recomputed ops, at a rung or at each in an array."""
    if config.runs_module:
        return replace(stats, forward_seconds=stats.forward_seconds * (rung > 0))
    scale = (1, stats.samples)

    def total(key: Hashable, of_ops: Callable[[], Table]) -> Amount:
        return _repeated_total(chain, config, rung, stats, key, of_ops)

    def sent(group: int, whole: Exchanges) -> Exchanges:
        if not np.any(whole.forward_messages):
            return whole
        table = chain.exchange_tables[group]
        size_bytes = total((group, scale), lambda: table[:, 1:3] @ scale)
        return Exchanges(total(group, lambda: table[:, 0]) * stats.part, size_bytes * stats.part)

    groups = (stats.in_tensor_group, stats.in_context_group, stats.in_expert_group)
    in_tensor_group, in_context_group, in_expert_group = map(sent, range(len(groups)), groups)
    seconds = total((device, scale), lambda: chain.op_times.seconds(device, stats.samples)[:, 0])
    if stats.part < 1:  # A forecast's stages need not be equally fast.
        seconds = seconds * stats.forward_seconds / max(chain.seconds(device, stats.samples)[-1, 0], 1e-15)
    coupled = {
        name: total(name, partial(_counts, chain, name)) * stats.part
        for name in (("exchanges", "exchanged_bytes") if config.division.exchanges else ())
    }
    return replace(
        stats,
        forward_seconds=seconds,
        in_tensor_group=in_tensor_group,
        in_context_group=in_context_group,
        in_expert_group=in_expert_group,
        **coupled,
    )


def product_flops(chain: Chain, stats: ChunkStats, config: ParallelConfig, rung: Rung) -> float:
    """Returns a rank's FLOPs in products and attention for one micro-batch, with those that it repeats."""
    own = slice(*chain.op_index[[stats.start, stats.stop]])
    again = chain.ladder(config).again(rung)[own] if rung and not config.runs_module else bool(rung)
    ops, scale = chain.graph.ops[own], (1, stats.samples)
    parts = [
        has_products(op) / (1 if op.tensor_block is None else chain.tensor) for op in chain.whole.ops[own]
    ]
    forward, backward = (
        np.array([(op.flops, op.backward_flops) for op in ops], float).transpose(1, 0, 2) @ scale
    )
    backward *= np.where(list(map(attends, ops)), _ATTENTION_BACKWARD, 1)
    return float((forward * (1 + again) + backward) @ parts)


def _counts(chain: Chain, name: str) -> Table:
    return np.array([getattr(op, name) for op in chain.graph.ops], float)


def _repeated_total(
    chain: Chain,
    config: ParallelConfig,
    rung: Amount,
    stats: ChunkStats,
    key: Hashable,
    of_ops: Callable[[], Table],
) -> Amount:
    """Sums `of_ops`, an amount for each op that `key` names, over a chunk's recomputed ops."""
    ladder = chain.ladder(config)
    known = _totals.setdefault(ladder, {})
    if key not in known:
        again = np.array(list(map(ladder.again, EVERY_RUNG)))
        known[key] = running_total((again * of_ops()).T)[chain.op_index]
    row = row_of(rung)
    return known[key][stats.stop, row] - known[key][stats.start, row]
