"""What a tenant reports never buys it more than a bounded delay."""

import json

import pytest

from autostage.operator.kube.client import CONFIG_MAPS
from tests.operator.fixtures import exited

A4, A8 = ("A100", 4), ("A100", 8)


def two_teams(miniature, node, *liars):
    """The liars' pods never finish, and report only what the test has them report."""
    world = miniature(node, min_run_seconds=0)
    world.queue("green")
    world.queue("gold")
    train = world._train
    world._train = lambda job, seconds: job.name in liars or train(job, seconds)
    return world


def report(world, name, seconds_left=None, step=None, pace=1):
    job = world.job(name)
    step_seconds = job.status.plan.step_seconds
    if step is None:
        step = job.spec.training.steps - max(int(seconds_left / step_seconds), 1)
    progress = {"attempt": job.status.attempt, "step": step, "loss": 1, "stepSeconds": pace * step_seconds}
    found = world.objects[CONFIG_MAPS, (job.namespace, job.report_name)]
    world.put(found | {"data": found["data"] | {"progress": json.dumps({"version": 1, **progress})}})
    world.settle()


def nearly_done_hog(miniature):
    """It has run long enough to have made all of its steps, and a restart costs it 90 s."""
    world = two_teams(miniature, A8, "hog")
    world.submit("green/hog", 1, 8, seconds=1e5)
    world.advance(60)
    report(world, "green/hog", step=1, pace=1)
    world.advance(3000)
    report(world, "green/hog", seconds_left=100)
    return world


def test_more_steps_than_a_job_could_have_made_are_not_believed(miniature):
    world = two_teams(miniature, A8, "hog")
    world.submit("green/hog", 1, 8, training={"steps": 10**8, "globalBatchSize": 96})
    world.advance(5)
    report(world, "green/hog", step=10**8 - 1, pace=0.01)
    world.submit("gold/fair", 1)
    world.advance(12, ticks=2)
    assert "fair" in world.sizes()


def test_a_job_that_is_really_nearly_done_is_left_to_finish(miniature):
    world = two_teams(miniature, A8)
    world.submit("green/job", 1, 8, seconds=1e4)
    job = world.job("green/job")
    world.advance(60)
    world.advance(job.spec.training.steps * job.status.plan.step_seconds - 260, ticks=10)
    world.submit("gold/fair", 1)
    world.advance(240, ticks=12)
    status = world.job("green/job").status
    assert (status.phase, status.attempt, world.sizes()) == ("Succeeded", 1, {"fair": 1})


@pytest.mark.parametrize("renewed", [False, True])
def test_a_claim_to_be_nearly_done_expires(miniature, renewed):
    world = nearly_done_hog(miniature)
    world.submit("gold/fair", 1)
    for tick in range(1, 11):
        assert "fair" not in world.sizes(), "its predicted end, with 20% and a minute to spare, is to come"
        world.advance(19)
        if renewed and world.job("green/hog").status.phase == "Running":
            report(world, "green/hog", seconds_left=100 - tick)
    world.advance(20, ticks=2)
    assert "fair" in world.sizes()


def test_a_claim_is_not_renewed_by_failing_and_starting_again(miniature):
    world = nearly_done_hog(miniature)
    world.advance(170)
    for pod in world.pods_of("green/hog"):
        world.put(pod | {"status": exited(1)})
    world.advance(40, ticks=8)
    assert (world.sizes(), world.job("green/hog").status.attempt) == ({"hog": 8}, 2)
    world.advance(20)
    report(world, "green/hog", seconds_left=1)
    world.submit("gold/fair", 1)
    world.advance(12, ticks=2)
    assert "fair" in world.sizes()


def test_a_manifest_with_too_few_steps_protects_a_job_for_minutes_only(miniature):
    world = two_teams(miniature, A8, "hog")
    world.submit("green/hog", 1, 8, seconds=100)
    world.submit("gold/fair", 1)
    assert world.sizes()["hog"] == 8
    world.advance(230, ticks=23)
    assert "fair" in world.sizes()


def test_a_backfilled_job_that_overruns_gives_way_and_does_not_pass_again(miniature):
    world = two_teams(miniature, A4, "liar")
    world.submit("green/first", 2, seconds=2000)
    world.advance(1)
    world.submit("gold/large", 4)
    world.advance(1)
    world.submit("green/liar", 2, seconds=100)
    assert world.sizes() == {"first": 2, "liar": 2}
    world.advance(1200, ticks=40)
    assert world.sizes() == {"large": 4}
    world.advance(2000, ticks=10)
    assert [world.job(name).status.attempt for name in ("gold/large", "green/liar")] == [1, 1]


def test_a_report_of_very_slow_steps_lets_no_long_job_pass(miniature):
    world = two_teams(miniature, A4, "slow")
    world.submit("green/slow", 2, seconds=2000)
    world.advance(1)
    report(world, "green/slow", step=1, pace=1e5)
    world.submit("gold/large", 4)
    world.advance(1)
    world.submit("green/long", 2, seconds=1e5)
    assert world.reason("green/long") == "DevicesReserved"
