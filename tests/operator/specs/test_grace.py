"""Pods get as long to stop as their checkpoint needs."""

from datetime import timedelta

import pytest

from tests.operator.fixtures import GIB, graph

LARGE = graph(layers=8, layer_bytes=GIB)
SAVE_SECONDS = 3 * 8 * GIB / 100e6  # The weights and Adam's two moments, at the documented rate.


def grace_of(world, name):
    (seconds,) = {pod["spec"]["terminationGracePeriodSeconds"] for pod in world.pods_of(name)}
    return seconds


@pytest.mark.parametrize("queued", [False, True])
def test_the_grace_period_covers_a_save_under_way_and_the_last_one(miniature, queued):
    world = miniature(("A100", 4), ("A100", 4))
    if queued:
        world.queue("a")
    world.submit("a/large", 4, model=LARGE)
    world.submit("a/small", 1, model=graph())
    assert 2 * SAVE_SECONDS < grace_of(world, "a/large") < 2 * SAVE_SECONDS + 120
    assert grace_of(world, "a/small") == 300

    world.advance(60, ticks=3)
    seconds = grace_of(world, "a/large")
    world.terminate(world.pods_of("a/large")[0], seconds)
    world.settle()
    status = world.job("a/large").status
    assert status.scheduling.place_kept_until > status.last_failure.time + timedelta(seconds=seconds)


def test_a_template_or_the_chart_may_allow_less_and_the_plan_says_so(miniature):
    world = miniature(("A100", 4), ("A100", 4), max_stop_seconds=400)
    world.queue("a")
    world.queue("b")
    world.submit("a/capped", 4, model=LARGE)
    world.submit("b/own", 4, model=LARGE, template={"spec": {"terminationGracePeriodSeconds": 20}})
    for name, seconds in (("a/capped", 400), ("b/own", 20)):
        assert grace_of(world, name) == seconds
        assert f"allows {seconds} s" in world.job(name).status.plan.notes[0]
