"""A batch is divided only where that is shown to give plain PyTorch's result."""

from dataclasses import replace

import pytest
import torch

from autostage.api.errors import UserError
from autostage.runtime.division import decision
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import composed, optimizers

slow = pytest.mark.slow


def composed_job(name, branches=False, group_size=None, device="cpu", **pins):
    params = (
        {"loss": name} if name in composed.MEANS | composed.SCALED | composed.COUPLED else {"parts": [name]}
    )
    settings = {"steps": 5, "microBatchSize": group_size}
    return job("composed:training", params | {"branches": branches}, training=settings, device=device, **pins)


def traced_here(assignment):
    return trace(harness.training_of(assignment), assignment.spec)


@pytest.mark.parametrize("branches", [False, pytest.param(True, marks=slow)])
def test_each_part_is_told_for_what_it_is(branches, monkeypatch):
    monkeypatch.setattr(decision, "_CHEAP_OPS", 0)  # As for a large graph, whose proof stands alone.
    apart = [*composed.PER_SAMPLE, *composed.MEANS, *(composed.BRANCHING if branches else composed.SCALED)]
    names = [*apart, *composed.COUPLING, *composed.COUPLED]
    reasons = {name: traced_here(composed_job(name, branches)).coupling_reason for name in names}
    assert [name for name in names if reasons[name] is None] == apart
    assert [name for name in names if reasons[name] and "composed.py:" not in reasons[name]] == [
        "clipped gradient",
        *["unread centre", "counted"] * branches,
    ]


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("batch norm", {"replicas": 2, "sharded": True, "recompute": True}),
        ("batch norm of tokens", {"replicas": 2, "stages": 2}),
        ("contrastive", {"replicas": 4}),
        ("time first roll", {"replicas": 2}),
        ("rare positives", {"replicas": 2, "microbatches": 2}),
        ("counted in a loop", {"stages": 2, "microbatches": 2}),
        pytest.param("soft count", {"stages": 2, "microbatches": 2}, marks=slow),
        pytest.param("count changed in place", {"replicas": 2}, marks=slow),
        pytest.param("shifted by slices", {"stages": 2}, marks=slow),
        ("moving centre", {"replicas": 2, "recompute": True}),
        ("sum", {"stages": 2, "microbatches": 4}),
        ("sum and mean", {"replicas": 2, "microbatches": 2}),
        ("class weights", {"stages": 2, "microbatches": 4}),
        pytest.param("mean over pairs", {"replicas": 2, "stages": 2, "sharded": True}, marks=slow),
        pytest.param("balanced", {"replicas": 2, "stages": 2, "schedule": "zero-bubble"}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.quick_cases(7)
def test_a_coupled_or_scaled_job_is_exact(name, pins, tmp_path):
    check(composed_job(name, **pins), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "branches"),
    [("batch norm", True), ("contrastive", False), pytest.param("class weights", False, marks=slow)],
)
def test_it_is_exact_on_gpus_too(name, branches, tmp_path):
    check(composed_job(name, branches, device="gpu", replicas=2), tmp_path)


@pytest.mark.parametrize(
    ("name", "branches", "pins"),
    [
        ("batch norm", True, {"replicas": 2}),
        ("batch norm", False, {"replicas": 2, "stages": 2}),
        ("counted", False, {"stages": 2}),
        ("padded", False, {"stages": 2}),
        pytest.param("padded", True, {"replicas": 2}, marks=slow),
    ],
    ids=str,
)
def test_groups_mean_the_same_under_every_plan(name, branches, pins, tmp_path):
    check(composed_job(name, branches, group_size=2, **pins), tmp_path)


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=slow)])
def test_a_part_without_positives_keeps_its_total_without_a_graph_too(microbatches, tmp_path):
    check(composed_job("rare positives", branches=True, replicas=2, microbatches=microbatches), tmp_path)


def test_coupling_behind_a_random_branch_is_found():
    assert "h.flip(0)" in traced_here(job("late_coupling:sometimes_mixed")).coupling_reason


def test_groups_that_update_a_buffer_stay_on_one_replica():
    with pytest.raises(UserError, match=r"one replica: each pass updates parts\.0\.centre"):
        harness.plan_of(composed_job("unread centre", group_size=2, replicas=2))


@pytest.mark.parametrize(
    ("habit", "microbatches", "cause"),
    [
        ("second norm", 1, "which BatchNorm layers run"),
        ("buffer", 1, "different values in largest"),
        ("mean of each kind", 1, "which means the loss takes"),
        pytest.param("mean of each kind", 2, "which means the loss takes", marks=slow),
        pytest.param("buffer", 2, "different values in largest", marks=slow),
    ],
)
def test_coupling_that_shows_only_later_stops_the_run_with_its_cause(habit, microbatches, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        harness.train(
            job("late_coupling:late", {"habit": habit}, replicas=2, microbatches=microbatches), tmp_path
        )
    assert len(harness.read_metrics(tmp_path)) == 1


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=slow)])
def test_a_mean_that_only_some_samples_have_is_exact(microbatches, tmp_path):
    check(job("late_coupling:late", {"habit": "extra mean"}, replicas=2, microbatches=microbatches), tmp_path)


@pytest.mark.parametrize("centres", [True, pytest.param(False, marks=slow)])
@pytest.mark.slow
def test_a_model_too_large_to_build_is_tried_too(centres):
    graph = traced_here(job("late_coupling:large", {"centres": centres}))
    assert graph.whole_reason and bool(graph.coupling_reason) == centres
    assert not centres or "h.mean(0)" in graph.coupling_reason


@pytest.mark.parametrize("how", ["root", pytest.param("sum", marks=slow)])
def test_the_evaluation_loss_does_not_depend_on_the_plan(how, tmp_path):
    assignment = job("late_coupling:evaluated", {"how": how}, replicas=2, microbatches=2)
    _, expected = check(assignment, tmp_path)
    training, model = harness.training_of(assignment), expected.model.eval()
    batches = [training.eval_dataset[start : start + 8] for start in (0, 8, 16)]
    with torch.no_grad():
        loss = sum(len(batch) * harness.plain_loss(training, model, batch) for batch in batches) / 20
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(float(loss), rel=1e-4)


def test_experts_with_a_balance_loss_exchange_only_its_few_values(tmp_path):
    assignment = job("zoo:mixtral", {"balanced": True}, replicas=2)
    assert sum(op.exchanged_bytes for op in harness.graph_of(assignment).ops) < 1000
    check(assignment, tmp_path)


def test_a_branch_for_a_single_sample_is_never_taken(tmp_path):
    assignment = job("late_coupling:doubled_alone", replicas=2)
    assignment.spec.training.global_batch_size = 4
    assert check(assignment, tmp_path) and harness.plan_of(assignment).micro_batch_size == 2
    with pytest.raises(UserError):
        harness.plan_of(job("late_coupling:doubled_alone", replicas=2, microbatches=4))


def test_pairs_are_found_while_their_hinge_is_still_straight():
    params = {"parts": ["sorted tokens", "time first"], "loss": "hidden pairs", "branches": True}
    assert "compared" in traced_here(job("composed:training", params)).coupling_reason


def test_sizes_that_happen_to_be_the_batchs_do_not_overrule_a_proof():
    """One line makes a (4, 4) tensor of four samples, and a (2, 2) one of two."""

    def loss(model, batch):
        return sum(model(batch[0])[:, :width].square().mean() for width in (4, 2))

    training = replace(optimizers.training(torch.optim.SGD, model=lambda: torch.nn.Linear(6, 5)), loss=loss)
    assert trace(training, job("unused:job").spec).coupling_reason is None
