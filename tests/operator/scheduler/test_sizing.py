"""How the scheduler divides devices, on snapshots that can be worked out by hand."""

from collections import Counter

import numpy as np
import pytest

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.scheduler.policy import schedule
from autostage.operator.scheduler.snapshot import Gang, Snapshot

HOUR, NOW = 3600, 1e7
DEMAND = np.array([1.0, 1.0, 0.0])


class Cluster:
    def __init__(self, *gpus):
        self.gpus, self.gangs = np.array(gpus), []

    def team(self, name, **quota):
        return QueueQuota(name, np.zeros(len(self.gpus), np.int64), **quota)

    def add(self, name, team, hours=1000, age=0, speeds=range(1, 9), devices_by_node=None, held=0, **fields):
        """`hours` are on one device. `speeds` maps sizes to speed-ups, or lists sizes that scale fully."""
        speeds = speeds if isinstance(speeds, dict) else {size: size for size in speeds}
        options = [SizeOption(size, 1 / speed) for size, speed in speeds.items()]
        gang = Gang(
            name, team, DEMAND, self.gpus, options, hours * HOUR, NOW - age, restart_seconds=90, **fields
        )
        if devices_by_node:
            gang.allocation, gang.interruptible_at = (
                Allocation(devices_by_node, 1 / speeds[sum(devices_by_node.values())]),
                NOW - held,
            )
        self.gangs.append(gang)

    def allocations(self):
        """Once the result are carried out. Gangs that wait for others to stop have none yet."""
        free = np.outer(self.gpus, DEMAND)
        allocations = {gang: gang.allocation for gang in self.gangs if gang.allocation}
        for allocation in allocations.values():
            for node, devices in allocation.devices_by_node.items():
                free[node] -= devices * DEMAND
        result = schedule(Snapshot(NOW, free, self.gangs))
        allocations |= {
            gang: order.allocation for gang, order in (result.nominations | result.reallocations).items()
        }
        used = sum(
            (Counter(allocation.devices_by_node) for allocation in allocations.values() if allocation),
            Counter(),
        )
        assert all(devices <= self.gpus[node] for node, devices in used.items())
        return {gang.name: allocation for gang, allocation in allocations.items() if allocation}

    def sizes(self):
        return {name: allocation.devices for name, allocation in self.allocations().items()}


def long_and_short(age, **fields):
    cluster = Cluster(8)
    team = cluster.team("a")
    cluster.add("long", team, hours=20, age=age)
    cluster.add("short", team, hours=2, **fields)
    return cluster.sizes()


def test_a_short_job_goes_before_a_long_one_until_that_is_old():
    young, old = long_and_short(age=0), long_and_short(age=30 * HOUR)
    assert young["short"] >= 6 and old["long"] >= 4


def test_priority_goes_before_age():
    assert long_and_short(age=30 * HOUR, priority=1)["short"] >= 6


@pytest.mark.parametrize("claim", [{"hours": 2}, {"age": 100 * HOUR}, {"priority": 100}])
def test_neither_length_nor_age_takes_another_teams_share(claim):
    cluster = Cluster(8)
    cluster.add("claimant", cluster.team("a"), **claim)
    cluster.add("other", cluster.team("b"))
    assert cluster.sizes() == {"claimant": 4, "other": 4}


@pytest.mark.parametrize(("held", "size"), [(0, 3), (24 * HOUR, 4)])
def test_a_small_unfairness_is_mended_only_once_it_has_lasted(held, size):
    cluster = Cluster(8)
    cluster.add("more", cluster.team("a"), devices_by_node={0: 5}, held=held)
    cluster.add("less", cluster.team("b", weight=1.2), devices_by_node={0: 3}, held=held)
    assert cluster.sizes()["less"] == size


@pytest.mark.parametrize(("speed", "size"), [(3, 4), (1.5, 1)])
def test_a_guarantee_takes_devices_back_for_growth_unless_most_would_be_wasted(speed, size):
    cluster = Cluster(8)
    cluster.add("owner", cluster.team("a", guaranteed=4), speeds={1: 1, 4: speed}, devices_by_node={0: 1})
    cluster.add("borrower", cluster.team("b", weight=10), devices_by_node={0: 7})
    assert cluster.sizes()["owner"] == size


def test_a_wasteful_size_still_gets_idle_devices():
    cluster = Cluster(8)
    cluster.add("job", cluster.team("a"), speeds={1: 1, 4: 1.5}, devices_by_node={0: 1})
    assert cluster.sizes() == {"job": 4}


def test_a_start_shrinks_the_job_that_misses_the_devices_least():
    cluster = Cluster(16)
    team = cluster.team("a")
    cluster.add("short", team, hours=2, speeds=[1, 2, 4], devices_by_node={0: 4})
    cluster.add("wasteful", team, speeds={1: 1, 8: 7, 12: 7.5}, devices_by_node={0: 12})
    cluster.add("new", team, speeds=[2])
    sizes = cluster.sizes()
    assert sizes["wasteful"] == 8 and sizes["short"] == 4


def test_a_graph_that_claims_a_miracle_does_not_take_the_cluster():
    cluster = Cluster(32)
    cluster.add(
        "liar", cluster.team("a"), speeds={1: 1, 16: 16, 31: 1e9}, devices_by_node={0: 16}, hours=1e12
    )
    cluster.add("other", cluster.team("b"), speeds=[1, 2, 4, 8, 16], devices_by_node={0: 16})
    assert cluster.sizes() == {"liar": 16, "other": 16}


@pytest.mark.parametrize(("overdue", "grows"), [(False, False), (True, True)])
def test_an_overdue_job_is_traded_with_like_a_long_one(overdue, grows):
    cluster = Cluster(8)
    cluster.add("hog", cluster.team("a"), hours=1e-3, devices_by_node={0: 7}, held=HOUR, overdue=overdue)
    cluster.add("other", cluster.team("b"), devices_by_node={0: 1}, held=HOUR)
    assert (cluster.sizes()["other"] > 1) == grows


def test_jobs_that_start_together_are_packed():
    cluster = Cluster(8, 8, 8)
    for name, sizes in (("a", [1, 2, 4]), ("b", [1, 2, 4, 8, 16]), ("c", [1, 2, 4])):
        cluster.add(name, cluster.team(name), speeds=sizes)
    assert {
        name: sorted(allocation.devices_by_node.values())
        for name, allocation in cluster.allocations().items()
    } == {
        "a": [4],
        "b": [8, 8],
        "c": [4],
    }


def test_the_rest_of_a_gang_leaves_a_whole_node_free():
    cluster = Cluster(8, 8, 4)
    cluster.add("job", cluster.team("a"), speeds=[12])
    assert cluster.allocations()["job"].devices_by_node == {0: 8, 2: 4}


@pytest.mark.parametrize(
    ("guaranteed", "new", "ending", "waits"),
    [
        (0, {}, {}, True),
        (2, {}, {}, False),
        (0, {"waiting_since": NOW - 360}, {}, False),
        (0, {"returning": True}, {}, False),
        (0, {"priority": 1}, {}, False),
        (0, {}, {"overdue": True}, False),
    ],
)
def test_a_borrower_waits_a_few_minutes_for_a_job_that_is_nearly_done(guaranteed, new, ending, waits):
    cluster = Cluster(8)
    team = cluster.team("a", guaranteed=4 + guaranteed)
    cluster.add("ending", team, hours=0.1, speeds=[4], devices_by_node={0: 4}, **ending)
    cluster.add("long", cluster.team("b"), devices_by_node={0: 4})
    cluster.add("new", team, speeds=[2], **{"waiting_since": NOW - 10} | new)
    assert (cluster.sizes()["long"] == 4) == waits


def test_no_more_jobs_wait_for_one_that_is_nearly_done_than_it_has_devices_for():
    cluster = Cluster(8)
    team = cluster.team("a")
    cluster.add("ending", team, hours=0.05, speeds=[2], devices_by_node={0: 2})
    cluster.add("long", team, devices_by_node={0: 6})
    for name in ("first", "second"):
        cluster.add(name, team, speeds=[2], waiting_since=NOW)
    assert cluster.sizes()["long"] == 4
