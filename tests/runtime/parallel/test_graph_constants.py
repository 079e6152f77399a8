"""A graph never runs on with what the user's code has changed since the trace."""

import pytest

from autostage.runtime.tracer.graph_constants import GraphConstants
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs.changing_jobs import changing


@pytest.mark.parametrize("what", ["loss", "target", "after", "activation", "thawed", "frozen"])
def test_each_kind_of_change_is_noticed(what):
    training = changing(what)
    model = training.model()
    constants, optimizer = GraphConstants(training, model), training.optimizer(model.named_parameters())
    assert constants.first_changed() is None
    optimizer.step()
    expected = {"thawed": "1.0.weight.requires_grad", "frozen": None}
    assert constants.first_changed() == expected.get(what, what)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("what", "named"), [("loss", False), ("target", True), ("thawed", False)])
def test_a_job_that_is_compiled_unasked_goes_back_to_its_module(what, named, tmp_path):
    params = {"inner": "changing_jobs:changing", "params": {"what": what, "named": named}}
    assignment = job("compiled_jobs:unasked", params, device="gpu", microbatches=2)
    plan = harness.plan_of(assignment).model_copy(update={"compiled": True})
    expected = harness.plain(job("changing_jobs:changing", {"what": what}, device="gpu"))
    harness.assert_matches(harness.train(assignment, tmp_path, plan), expected)


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{}, {"stages": 2}, {"replicas": 2, "sharded": True}], ids=str)
def test_a_weight_that_the_optimizers_factory_freezes_is_not_trained(pins, tmp_path):
    clipped = {"maxGradNorm": 0.1}
    assignment = job("changing_jobs:changing", {"what": "frozen"}, training=clipped, microbatches=2, **pins)
    plan = harness.plan_of(assignment).model_copy(update={"runs_graph": True})
    harness.check(assignment, tmp_path, plan)
