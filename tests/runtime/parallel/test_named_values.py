"""The values that a loss returns beside itself, against a plain loop on the whole batch and the whole set."""

import numbers

import pytest
import torch
from torch.utils.data import default_collate

from autostage.api.errors import UserError
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.jobs import logged_values

slow = pytest.mark.slow
_OURS = {"step", "seconds", "learning_rate", "grad_norm", "epoch", "samples_per_second"}
_NEED_VARYING_ROWS = {"ragged_median"}
_NEED_A_GRAPH = _NEED_VARYING_ROWS | {"kept_dimension", "median", "spread"}


def _numbers(result):
    def is_number(value):
        return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)

    return {
        name: torch.as_tensor(value).double().item() for name, value in result.items() if is_number(value)
    }


def _plain_records(assignment):
    training, settings = harness.training_of(assignment), assignment.spec.training
    torch.manual_seed(settings.seed)
    model, collate = training.model(), training.collate_fn or default_collate
    optimizer, records = training.optimizer(list(model.named_parameters())), []
    batch, size = settings.global_batch_size, settings.micro_batch_size or settings.global_batch_size
    for start in range(0, settings.steps * batch, batch):
        firsts = range(start, start + batch, size)
        results = [training.loss(model, collate(training.dataset[at : at + size])) for at in firsts]
        (sum(result["loss"] for result in results) / len(results)).backward()
        groups = list(map(_numbers, results))
        records.append({name: sum(group[name] for group in groups) / len(groups) for name in groups[0]})
        optimizer.step()
        optimizer.zero_grad()
    result = training.loss(model.eval(), collate(training.eval_dataset))
    evaluated = _numbers(result) | _numbers(
        training.compute_metrics(result) if training.compute_metrics else {}
    )
    records[-1] |= {f"eval_{name}": value for name, value in evaluated.items()}
    return records


def _check(assignment, output, left_out, plan=None):
    plan = plan or harness.plan_of(assignment)
    harness.train(assignment, output, plan)
    unchecked = set(_OURS)
    if assignment.spec.params.get("form", "masked") != "masked":
        unchecked.add("eval_loss")  # A summed loss is taken over batches.
    missing = set()
    for actual, expected in zip(harness.read_metrics(output), _plain_records(assignment), strict=True):
        missing |= {name.removeprefix("eval_") for name in expected.keys() - actual.keys()}
        logged = {name: value for name, value in actual.items() if name not in unchecked}
        assert logged == pytest.approx({name: expected[name] for name in logged}, rel=1e-4, abs=1e-6)
    assert missing == left_out
    return plan


def _job(params=None, entrypoint="job", **options):
    return harness.job(f"logged_values:{entrypoint}", params, **options)


@pytest.mark.parametrize(
    ("params", "pins"),
    [
        ({"metrics": True}, {"stages": 2, "microbatches": 2}),
        pytest.param({"metrics": True}, {"replicas": 2, "sharded": True, "recompute": True}, marks=slow),
        pytest.param({"metrics": True}, {"tensor": 2, "microbatches": 2}, marks=slow),
        pytest.param({"metrics": True}, {"stages": 2, "replicas": 2, "schedule": "zero-bubble"}, marks=slow),
        pytest.param({"in_python": True}, {"microbatches": 8}, marks=slow),
        pytest.param({"form": "sum"}, {"stages": 2, "microbatches": 2, "recompute": True}, marks=slow),
        pytest.param({"form": "mixed"}, {"microbatches": 2}, marks=slow),
    ],
)
def test_values_are_those_of_the_whole_batch(params, pins, tmp_path):
    plan = _check(_job(params, **pins), tmp_path, _NEED_VARYING_ROWS)
    notes = [note for note in plan.notes if note.startswith("Left out")]
    assert len(notes) == 2
    assert all(": ragged_median, because" in note and "compute_metrics" in note for note in notes)


def test_a_model_without_a_graph(tmp_path):
    plan = _check(
        _job({"branches": True, "metrics": True}, replicas=2, microbatches=2), tmp_path, _NEED_A_GRAPH
    )
    assert any(": kept_dimension, median, spread, ragged_median, because" in note for note in plan.notes)


def test_uneven_replicas_with_rows_of_different_lengths(tmp_path):
    assignment = _job({"ragged": True, "metrics": True}, replicas=2, microbatches=1)
    plan = harness.plan_of(assignment).model_copy(update={"replica_sizes": [5, 3], "micro_batch_size": 5})
    _check(assignment, tmp_path, set(), plan)


@slow
def test_a_transformers_model_takes_other_ways_than_in_its_trace(tmp_path):
    _check(_job(entrypoint="language_model", replicas=2, sharded=True), tmp_path, set())


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("pins", [{"stages": 2}, {"replicas": 2}])
def test_values_add_no_wait_for_the_gpu(pins, tmp_path):
    settings = {"steps": 4, "precision": "bf16"}
    assignment = _job(entrypoint="accuracy", training=settings, device="gpu", microbatches=2, **pins)
    events = harness.train(assignment, tmp_path).events
    assert {"accuracy", "eval_accuracy", "eval_median"} <= harness.read_metrics(tmp_path)[-1].keys()
    if events is not None:
        assert max(len(events.where(kind="sync", rank=rank, step=2)) for rank in (0, 1)) <= 2


@slow
def test_other_ways_to_write_a_value(tmp_path):
    _check(_job(entrypoint="habits", microbatches=4), tmp_path, set())


@slow
def test_groups_give_the_mean_of_their_values(tmp_path):
    _check(_job(training={"microBatchSize": 4}, stages=2), tmp_path, _NEED_VARYING_ROWS)
    assert "ragged_median" in harness.read_metrics(tmp_path)[0]


@slow
def test_a_number_that_a_hook_changes_is_not_taken_from_the_trace(tmp_path):
    _check(_job({"anneals": True}, microbatches=2), tmp_path, _NEED_A_GRAPH)


@slow
def test_a_callbacks_own_counter_changes_no_value(tmp_path):
    _check(_job(entrypoint="one_object", replicas=2), tmp_path, set())


@slow
@pytest.mark.parametrize(
    ("callback", "pins"), [("on_metrics", {"stages": 2}), ("compute_metrics", {"replicas": 2})]
)
def test_a_callback_may_not_change_the_loss(callback, pins, tmp_path):
    with pytest.raises(UserError, match=f"Training.{callback} changed `beta`"):
        harness.train(_job({"changed_by": callback}, "one_object", **pins), tmp_path)


@slow
@pytest.mark.parametrize("has_values", [True, False])
def test_a_compiled_graph_gives_way_to_a_number_that_a_hook_changes(has_values, tmp_path):
    params = {"changed_by": "hook", "has_values": has_values}
    assignment = _job(params, "one_object", training={"compile": True}, microbatches=2)
    _check(assignment, tmp_path, {"median"} if has_values else set())


@slow
def test_a_rewritten_graph_does_not_ignore_a_number_that_a_hook_changes(tmp_path):
    with pytest.raises(UserError, match="`beta` has changed"):
        harness.train(_job({"changed_by": "hook", "couples": True}, "one_object", replicas=2), tmp_path)


@slow
@pytest.mark.parametrize("pins", [{"stages": 2}, {"stages": 2, "tensor": 2}], ids=str)
def test_a_pass_that_is_only_logged_may_come_first(pins, tmp_path):
    _check(_job(entrypoint="logged_pass_first", microbatches=2, **pins), tmp_path, set())


@slow
def test_values_of_some_passes_or_of_pairs_leave_the_batch_divisible(tmp_path):
    _check(_job(entrypoint="sometimes", replicas=2, microbatches=2), tmp_path, {"pairs"})


@slow
def test_values_of_a_loss_that_pairs_its_samples(tmp_path):
    _check(_job(entrypoint="contrastive", replicas=2), tmp_path, set())


@slow
@pytest.mark.parametrize("pins", [{"microbatches": 2}, {"replicas": 2, "sharded": True}])
def test_compiled_passes(pins, tmp_path):
    _check(_job({"ragged": True}, training={"compile": True}, **pins), tmp_path, set())


def _graph(values, evaluates=False, **settings):
    training = logged_values.with_values(values)
    training.eval_dataset = training.eval_dataset if evaluates else None
    return trace(training, _job(training=settings).spec)


def test_entries_that_are_not_logged_add_no_op():
    plain = _graph(lambda logits, labels: {})
    assert _graph(lambda logits, labels: {"scores": logits.softmax(-1), "note": "text"}) == plain


def test_a_fixed_batch_size_is_not_logged_as_a_constant():
    graph = _graph(lambda logits, labels: {"rows": sum(1 for _ in logits)})
    assert any(": rows, because the model fixes its batch size" in note for note in graph.notes)


@pytest.mark.parametrize(
    ("values", "training", "message"),
    [
        (dict.fromkeys(map(str, range(65)), 1), {}, "65 values to log, and a job may have 64"),
        ({"x" * 101: 1}, {}, "name has 101 characters"),
        ({"accuracy": 1}, {"keepBest": {"metric": "acuracy"}}, "has only eval_accuracy, eval_loss"),
    ],
)
def test_refusals_at_the_trace(values, training, message):
    with pytest.raises(UserError, match=message):
        _graph(lambda logits, labels: values, evaluates=True, **training)
