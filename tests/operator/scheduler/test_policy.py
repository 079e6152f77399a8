"""The scheduler is a pure function of its snapshot."""

import random
from collections import Counter
from dataclasses import fields, is_dataclass

import numpy as np

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.scheduler.policy import schedule
from autostage.operator.scheduler.snapshot import Gang, Snapshot

NOW, NODES, NODE_GPUS = 1e7, 3, 4
DEMAND = np.array([1.0, 1.0, 0.0])


def contents(value):
    """A deep copy that compares by value, which gangs and arrays do not."""
    if is_dataclass(value):
        return {field.name: contents(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return [(contents(key), contents(item)) for key, item in value.items()]
    return list(map(contents, value)) if isinstance(value, list | tuple | np.ndarray) else value


def random_snapshot(seed):
    """Running and pending gangs of two queues. Some have a plan, on devices that may be taken."""
    rng, gpus = random.Random(seed), np.full(NODES, NODE_GPUS)
    queues = [QueueQuota(name, np.zeros(NODES, np.int64), rng.choice([0, 6])) for name in "ab"]
    free, gangs = np.outer(gpus, DEMAND), []
    for name in range(rng.randint(2, 9)):
        options = [SizeOption(size, 1 / size) for size in (1, 2, 4, 8)[rng.randrange(3) :]]
        gang = Gang(name, rng.choice(queues), DEMAND.copy(), gpus, options, 1e6, NOW - name)
        gang.priority, gang.quota_per_device = rng.randrange(2), {"quota": 1}
        node, size = rng.randrange(NODES), rng.choice([one for one in options if one.devices <= NODE_GPUS])
        allocation = Allocation({node: size.devices}, size.step_seconds)
        if free[node, 0] >= size.devices and rng.random() < 0.6:
            gang.allocation, gang.interruptible_at = allocation, 0
            free[node] -= size.devices * DEMAND
        elif rng.random() < 0.6:
            gang.preferred, gang.planned = allocation, True
        gangs.append(gang)
    return Snapshot(NOW, free, gangs, {"quota": 10})


def test_scheduling_leaves_the_snapshot_as_it_was():
    seen = Counter()
    for seed in range(60):
        snapshot = random_snapshot(seed)
        before = contents(snapshot)
        result = schedule(snapshot)
        assert contents(snapshot) == before, f"seed {seed}"
        assert contents(schedule(snapshot)) == contents(result), f"seed {seed}"
        for gang, nomination in result.nominations.items():
            assert nomination.keeps_plan == (gang.planned and nomination.allocation is gang.preferred)
            seen["plan kept" if nomination.keeps_plan else "plan dropped" if gang.planned else "no plan"] += 1
        seen.update("resize" if one.allocation else "eviction" for one in result.reallocations.values())
        seen.update("wait" for _ in result.waits)
    assert seen.keys() == {"plan kept", "plan dropped", "no plan", "resize", "eviction", "wait"}
