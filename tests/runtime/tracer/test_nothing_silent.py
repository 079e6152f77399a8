"""What a trace could silently change is either kept, or refused with the user's line."""

import pytest

from autostage.api.errors import UserError
from tests.runtime import harness
from tests.runtime.harness import check, graph_of, job

MASKS = [
    *("divided by the mask's sum", "mean of a selection", "class weights", "two masks and a plain mean"),
    *("after an accuracy", "in a region, with a learned weight"),
]


@pytest.mark.parametrize("pins", [{"stages": 2}, {"replicas": 2}], ids=str)
@pytest.mark.parametrize("style", MASKS)
@pytest.mark.quick_cases(5)
def test_masked_means_are_weighted_by_their_labels(style, pins, tmp_path):
    check(job("language_models:masked_loss", {"style": style}, microbatches=4, **pins), tmp_path)


@pytest.mark.parametrize(
    ("style", "replicas", "microbatches"),
    [
        ("two masks and a plain mean", 2, 2),
        ("in a region, with a learned weight", 2, 1),
        ("skipped without labels", 2, 1),
        ("one mean for each sample", 2, 1),
    ],
)
def test_masked_means_are_weighted_without_a_graph_too(style, replicas, microbatches, tmp_path):
    params = {"style": style, "branching": style != "one mean for each sample"}
    assignment = job("language_models:masked_loss", params, replicas=replicas, microbatches=microbatches)
    assert graph_of(assignment).whole_reason
    check(assignment, tmp_path)


@pytest.mark.parametrize(
    "habit",
    [
        *("autograd function", "tensor hook", "module hook", "weight hook", "forward hook", "no_grad"),
        *("plain tensor attribute", "scratch attribute", "len", "loop over samples"),
        *("reentrant checkpoint", "function in a region"),
    ],
)
@pytest.mark.quick_cases(6)
def test_a_habit_keeps_its_effect_in_a_pipeline(habit, tmp_path):
    check(job("odd_habits:odd", {"habit": habit}, stages=3, microbatches=2), tmp_path)


@pytest.mark.parametrize("sharded", [False, True])
def test_unused_scalar_and_borrowed_weights_under_replicas(sharded, tmp_path):
    check(job("odd_habits:odd", {"habit": "weight read from outside"}, replicas=2, sharded=sharded), tmp_path)


def test_a_weight_with_a_hook_is_not_sharded():
    with pytest.raises(UserError, match=r"third\.0\.weight has a gradient hook"):
        harness.plan_of(job("odd_habits:odd", {"habit": "weight hook"}, replicas=2, sharded=True))


def test_an_optimizer_that_looks_across_weights_keeps_them_on_one_stage():
    with pytest.raises(UserError, match="NormalisedSGD updates each weight from the others"):
        harness.plan_of(job("odd_habits:normalised", stages=2))


def test_torchs_own_transformer_with_a_causal_mask_is_split(tmp_path):
    check(job("regressions:causal_encoder", stages=2), tmp_path)


@pytest.mark.parametrize(
    "habit", ["branch on values", "counter", "global counter", "history", "carried tensor", "python random"]
)
def test_pinned_stages_are_refused_with_the_users_line(habit):
    with pytest.raises(UserError) as refusal:
        harness.plan_of(job("odd_habits:odd", {"habit": habit}, stages=2))
    assert "odd_habits.py:" in str(refusal.value)
    assert f"# the {habit.removesuffix(' on values')}" in str(refusal.value)


@pytest.mark.parametrize(("where", "name"), [("attribute", "projection"), ("in a list", "a tensor")])
def test_a_tensor_that_is_updated_after_its_use_is_not_frozen(where, name):
    with pytest.raises(UserError, match=f"{name} carries state from one pass to the next"):
        harness.plan_of(job("odd_habits:odd", {"habit": f"updated tensor {where}"}, stages=2))


def test_a_tensor_that_each_pass_makes_anew_is_no_state():
    assert len(harness.plan_of(job("odd_habits:odd", {"habit": "updated literal"}, stages=2)).stages) == 2


@pytest.mark.parametrize(("habit", "sharded"), [("branch on values", True), ("counter", False)])
def test_an_uncapturable_model_trains_whole_and_the_plan_says_why(habit, sharded, tmp_path):
    assignment = job("odd_habits:odd", {"habit": habit}, stages=None, replicas=2, sharded=sharded)
    plan = harness.plan_of(assignment)
    assert any("odd_habits.py:" in note for note in plan.notes)
    check(assignment, tmp_path, plan)


def test_a_bug_in_the_forward_pass_stops_the_trace_with_its_line():
    with pytest.raises(
        UserError, match=r"odd_habits.py:\d+ .*# the wrong shape.*shapes cannot be multiplied"
    ):
        graph_of(job("odd_habits:odd", {"habit": "wrong shape"}))


@pytest.mark.parametrize(
    "how",
    ["sum over batch size", "weighted terms", "batchmean", "norm of each", "constant weights", "own row"],
)
def test_a_mean_over_samples_is_not_taken_for_coupling(how):
    assert graph_of(job("odd_habits:uncoupled", {"how": how})).coupling_reason is None


def test_weights_that_are_sharded_along_a_later_dimension_train_and_resume(tmp_path):
    pins = {"replicas": 2, "sharded": True}
    harness.train(job("odd_habits:stacked", training={"steps": 2}, **pins), tmp_path)
    check(job("odd_habits:stacked", training={"steps": 4}, stages=2, **pins), tmp_path)
