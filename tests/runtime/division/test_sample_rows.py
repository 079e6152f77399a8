"""A collate_fn may make several rows of a sample, and every part of the batch then gets whole samples."""

import random

import pytest
import torch

from autostage.api.errors import UserError
from autostage.runtime.data.layout import infer_layout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.division import decision, verdict
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.harness import check, job

slow = pytest.mark.slow
SAMPLES = [{"views": torch.arange(4) + 10 * index, "label": index} for index in range(12)]


def _views(samples, order):
    return torch.stack([samples[sample]["views"][view] for sample, view in order(len(samples))])[:, None]


ORDERS = {
    "stacked": lambda n: [(s, v) for v in range(4) for s in range(n)],
    "interleaved": lambda n: [(s, v) for s in range(n) for v in range(4)],
    "two stacks of pairs": lambda n: [(s, v + w) for v in (0, 2) for s in range(n) for w in (0, 1)],
}


def layout_of(collate):
    return infer_layout(SampleStream(SAMPLES, collate, seed=0))


@pytest.mark.parametrize("order", ORDERS)
def test_a_slice_is_what_its_samples_collate_to(order):
    def collate(samples):
        views = _views(samples, ORDERS[order])
        kinds = torch.tensor([view for _, view in ORDERS[order](len(samples))])
        labels = torch.tensor([sample.pop("label") for sample in samples])
        return views, views.expand(-1, 3).T, kinds, labels, torch.ones_like(views)

    layout = layout_of(collate)
    parts = layout.split(layout.samples.collate(SAMPLES[:6]), [1, 3, 2])
    for part, samples in zip(parts, (SAMPLES[:1], SAMPLES[1:4], SAMPLES[4:6]), strict=True):
        torch.testing.assert_close(part.tensors, layout.samples.collate(samples).tensors)
    assert layout.batch_dimensions[4, 0] == layout.batch_dimensions[0, 0]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("habit", ["sorts", "draws"])
def test_rows_are_found_behind_sorting_and_noise(order, habit):
    def collate(samples):
        if habit == "sorts":
            return _views(sorted(samples, key=lambda sample: sample["label"]), ORDERS[order])
        views = _views(samples, ORDERS[order])
        return views + torch.tensor([[[random.random() for _ in range(int(v) + 1)][-1]] for v in views])

    layout = layout_of(collate)
    parts = layout.split(layout.samples.collate(SAMPLES[:3]), [1, 1, 1])
    assert [(part.tensors[0] // 10).unique().tolist() for part in parts] == [[0], [1], [2]]


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: torch.cat([s["views"] for s in samples])[None],
        lambda samples: torch.cat([s["views"][: 2 + s["label"] % 2] for s in samples]),
        lambda samples: (torch.cat([s["views"] for s in samples]), 4 * torch.arange(len(samples))),
    ],
    ids=["one row", "uneven rows", "offsets"],
)
def test_other_joined_batches_are_not_sliced(collate):
    assert not layout_of(collate).sliceable


def test_a_later_sample_with_more_rows_is_refused():
    layout = layout_of(lambda samples: torch.cat([sample["views"] for sample in samples]))
    with pytest.raises(UserError, match="has 10 rows for 2 samples"):
        layout.split(layout.samples.collate([SAMPLES[0], {"views": torch.arange(6)}]), [1, 1])


APART = [
    *(("stacked", loss) for loss in ("chunk", "split", "halves", "two rows", "joined again", "swapped")),
    *(("interleaved", loss) for loss in ("strides", "two columns", "summed strides")),
    ("choices", "best of three"),
]
COUPLED = [
    *(("stacked", loss) for loss in ("strides", "two columns", "centred", "by place", "contrastive")),
    *(("interleaved", loss) for loss in ("chunk", "two rows", "swapped", "contrastive")),
    ("stacked", "neighbours"),
]


def scored(collator, loss, branches=False, **pins):
    params = {"collator": collator, "loss": loss, "branches": branches}
    return job("preferences:scored", params, training={"steps": 5}, **pins)


def traced_here(assignment):
    training = harness.training_of(assignment)
    training.eval_dataset = None
    return trace(training, assignment.spec)


@pytest.mark.parametrize(("collator", "loss"), APART)
def test_the_graph_alone_shows_that_pairs_stay_apart(collator, loss, monkeypatch):
    monkeypatch.setattr(decision, "_CHEAP_OPS", 0)
    monkeypatch.delattr(verdict.DivisionExperiment, "run")
    graph = traced_here(scored(collator, loss))
    assert not (graph.whole_reason or graph.coupling_reason or graph.fixed_micro_batch_size)
    assert not graph.division.rewritten


@pytest.mark.parametrize("branches", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(("collator", "loss"), COUPLED)
def test_rows_of_different_samples_that_meet_are_coupled(collator, loss, branches, monkeypatch):
    monkeypatch.setattr(decision, "_CHEAP_OPS", 0)
    assert traced_here(scored(collator, loss, branches)).coupling_reason


@pytest.mark.parametrize(
    ("collator", "loss", "pins"),
    [
        ("stacked", "chunk", {"stages": 2, "microbatches": 4}),
        ("stacked", "contrastive", {"replicas": 2}),
        pytest.param("interleaved", "strides", {"replicas": 2, "microbatches": 4}, marks=slow),
        pytest.param("stacked", "halves", {"branches": True, "replicas": 2, "microbatches": 2}, marks=slow),
        pytest.param("choices", "best of three", {"stages": 2, "microbatches": 8}, marks=slow),
        pytest.param("interleaved", "chunk", {"replicas": 2}, marks=slow),
        pytest.param("stacked", "by place", {"replicas": 2}, marks=slow),
    ],
    ids=str,
)
def test_training_and_evaluation_are_exact(collator, loss, pins, tmp_path):
    assignment = scored(collator, loss, **pins)
    _, expected = check(assignment, tmp_path)
    training = harness.training_of(assignment)
    batches = training.eval_dataset[:8], training.eval_dataset[8:]
    with torch.no_grad():
        total = sum(len(batch) * harness.plain_loss(training, expected.model, batch) for batch in batches)
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(float(total) / 13, rel=1e-4)
