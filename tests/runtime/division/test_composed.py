"""Random models, losses and optimizers train to plain PyTorch's weights, or are refused before training."""

import pytest

from autostage.api.errors import UserError
from tests.runtime import harness
from tests.runtime.jobs import composed

_CASES = 300


def outcome(seed, folder):
    """Raises for a wrong result, or for a refusal of a job that has a graph and no pins."""
    case = composed.draw(seed)
    settings = {"steps": 5, "microBatchSize": case.group_size}
    assignment = harness.job("composed:training", case.params, training=settings, **case.pins)
    try:
        plan, result = harness.plan_of(assignment), "as pinned"
    except UserError as refusal:
        assert refusal.reason in ("CoupledLoss", "CannotSplit"), refusal
        if harness.graph_of(assignment).whole_reason:
            return "refused"
        assignment = harness.job(
            "composed:training", case.params, training=settings, stages=None, replicas=None
        )
        assignment.spec.devices.min = assignment.spec.devices.max = 2
        plan, result = harness.plan_of(assignment), "without the pins"
    harness.check(assignment, folder / str(seed), plan)
    return result


def outcomes(seeds, folder):
    found, wrong = {}, {}
    for seed in seeds:
        try:
            found[seed] = outcome(seed, folder)
        except (AssertionError, UserError) as error:
            wrong[seed] = f"{composed.draw(seed)}: {error!s:.300}"
    assert not wrong
    return found


def test_a_few(tmp_path):
    found = outcomes(range(3), tmp_path)
    assert all(found[seed] == "as pinned" for seed in found if composed.draw(seed).is_per_sample)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_many(tmp_path):
    found = outcomes(range(3, 3 + _CASES), tmp_path)
    kept = [found[seed] == "as pinned" for seed in found if composed.draw(seed).is_per_sample]
    print(f"{sum(kept)} of {len(kept)} per-sample jobs kept their pins;", *sorted(set(found.values())))
    assert len(kept) > _CASES / 4
    assert sum(kept) > 0.95 * len(kept)
