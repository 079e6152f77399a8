"""The planner's device and host memory against the runtime's, with offloaded state or a compiled plan."""

import pytest

from tests import gpus
from tests.benchmarks.test_rehearsal import SMALL, check, pinned

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(gpus.are_real(), reason="the stand-in needs a torch without CUDA"),
]


def test_predictions_hold_where_the_update_is_the_peak():
    model = SMALL._replace(batch=2, length=256)
    cases = [
        pinned(model, microbatches=1, offload=True),
        pinned(model, replicas=2, microbatches=1, sharded=True, offload=True),
    ]
    for case in cases:
        case.assignment.spec.training.fuse = True
    assert all(rehearsal.plan.offload for rehearsal in check(cases))


def test_a_compiled_plan_holds_for_ranks_that_must_run_it_eagerly():
    case = pinned(SMALL._replace(batch=4), replicas=2, microbatches=1)
    case.assignment.spec.training.fuse, case.assignment.spec.training.steps = True, 10**6
    assert check([case])[0].plan.compiled
