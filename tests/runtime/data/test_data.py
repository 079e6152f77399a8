"""Which samples a step sees, and evaluation."""

import pytest
import torch

from autostage.api.errors import UserError
from autostage.runtime.data.samples import SampleStream
from tests.runtime import harness
from tests.runtime.harness import check, job


def test_the_stream_wraps_across_epochs():
    assert SampleStream(range(5), None, seed=0).take(3, 8) == [3, 4, 0, 1, 2, 3, 4, 0]


def test_each_epoch_is_another_seeded_permutation():
    first, second = (SampleStream(range(50), None, 7, shuffle=True).take(start, 50) for start in (0, 50))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert SampleStream(range(50), None, 7, shuffle=True).take(45, 10) == first[45:] + second[:5]
    assert SampleStream(range(50), None, 8, shuffle=True).take(0, 50) != first


def test_a_random_iterable_replays_to_the_same_position():
    class Noise:
        def __iter__(self):
            return (torch.rand(()).item() for _ in range(6))

    stream, taken = SampleStream(Noise(), None, seed=0), []
    for start in range(0, 16, 4):
        taken += stream.take(start, 4)
        torch.manual_seed(start)  # as dropout's seeding does between steps
    assert len(set(taken)) == 16
    assert SampleStream(Noise(), None, seed=0).take(9, 7) == taken[9:]


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ([], "is empty"),
        (iter([1]), "can start again"),
        (torch.utils.data.DataLoader([1]), "not a DataLoader"),
    ],
)
def test_an_unusable_data_set_is_refused(dataset, words):
    with pytest.raises(UserError, match=words):
        SampleStream(dataset, None, seed=0)


@pytest.mark.parametrize(
    "pins", [pytest.param({"stages": 2}, marks=pytest.mark.slow), {"replicas": 2}], ids=str
)
@pytest.mark.usefixtures("shared_trace")
def test_an_iterable_that_would_shard_itself_resumes_with_loader_workers(pins, tmp_path):
    for steps in (2, 4):
        check(
            job("language_models:streamed", training={"loaderWorkers": 2, "steps": steps}, **pins), tmp_path
        )


@pytest.mark.usefixtures("shared_trace")
def test_shuffling_and_augmentation_do_not_depend_on_the_plan_or_the_workers(tmp_path):
    def losses(name, workers=0, seed=0, **pins):
        settings = {"shuffle": True, "steps": 4, "loaderWorkers": workers, "seed": seed}
        return harness.train(
            job("language_models:augmented", training=settings, **pins), tmp_path / name
        ).losses

    alone = losses("alone")
    assert losses("split", workers=2, stages=2, replicas=2) == pytest.approx(alone, rel=1e-4)
    assert losses("reseeded", seed=1) != pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize(
    "pins",
    [{"replicas": 2}, pytest.param({"stages": 3}, marks=pytest.mark.slow), {"stages": 2, "replicas": 2}],
    ids=str,
)
def test_batches_of_varying_length(pins, tmp_path):
    check(job("language_models:ragged", training={"steps": 5}, microbatches=2, **pins), tmp_path)


def test_memory_is_planned_for_the_longest_sample():
    assignment = job("language_models:ragged", training={"steps": 5})
    longest = max(len(ids) for ids, _ in harness.training_of(assignment).dataset)
    assert harness.graph_of(assignment).ops[0].output_bytes == (0, 8 * longest)


def test_a_model_that_fixes_its_length_trains_whole_or_says_how_to_pad(tmp_path):
    with pytest.raises(UserError, match="pad every sample to one length"):
        harness.plan_of(job("language_models:ragged", {"recurrent": True}, stages=2))
    check(job("language_models:ragged", {"recurrent": True}, replicas=2), tmp_path)


def test_samples_that_do_not_stack_say_how_to_pad(tmp_path):
    with pytest.raises(UserError, match="pad every sample to one length"):
        harness.train(job("language_models:ragged_without_collate", stages=2), tmp_path)


def test_a_batch_may_be_a_dataclass_with_names_in_it(tmp_path):
    check(job("odd_habits:records", stages=2, microbatches=2), tmp_path)


@pytest.mark.parametrize(
    ("entrypoint", "params", "pins"),
    [
        ("language_model", {"dropout": 0.5}, {"replicas": 2, "sharded": True}),
        pytest.param(
            "language_model",
            {"dropout": 0.5},
            {"stages": 2, "schedule": "interleaved"},
            marks=pytest.mark.slow,
        ),
        ("language_model", {"dropout": 0.5}, {"stages": 2, "replicas": 2, "sharded": True}),
        pytest.param("language_model", {"dropout": 0.5}, {"stages": 2, "tensor": 2}, marks=pytest.mark.slow),
        ("ragged", {}, {"stages": 3}),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_evaluation_is_the_plain_models_loss_with_dropout_off(entrypoint, params, pins, tmp_path):
    settings = {"evalEverySteps": 2}
    assignment = job(
        f"language_models:{entrypoint}",
        {**params, "evaluate": True},
        training=settings,
        microbatches=2,
        **pins,
    )
    weights = harness.train(assignment, tmp_path).weights
    records = harness.read_metrics(tmp_path)
    assert ["eval_loss" in record for record in records] == [False, True, True]
    training = harness.training_of(assignment)
    model = training.model().eval()
    model.load_state_dict(weights)
    expected = harness.plain_loss(training, model, training.eval_dataset).item()
    assert records[-1]["eval_loss"] == pytest.approx(expected, rel=1e-4)
