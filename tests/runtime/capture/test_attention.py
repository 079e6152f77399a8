"""Traced attention keeps the flash kernel where the batch allows it, and is exact where it does not."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.capture.export.mask_patterns import MaskPattern
from autostage.runtime.capture.program import arguments, kind, shape_of
from autostage.runtime.parallel.chunks.fragments import Fragment
from autostage.runtime.tracer.trace import training_layout
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import zoo

LENGTH = zoo.LENGTH
BF16 = {"precision": "bf16"}


def traced(training, precision="fp32", device_type="cpu"):
    model, layout = training.model(), training_layout(training, job("zoo:llama").spec)
    return LossExporter(training, model, layout, precision, device_type).trace(), model, layout


def attentions(program):
    return [arguments(op) for op in program.ops if kind(op) == "scaled_dot_product_attention"]


@pytest.mark.parametrize(("precision", "grouped"), [("bf16", True), ("fp32", False)])
def test_a_mask_that_is_always_causal_is_gone(precision, grouped):
    training = harness.training_of(job("gpu_habits:llama", {"window": LENGTH}))
    for given in attentions(traced(training, precision, "gpu")[0]):
        assert (given["attn_mask"], given["is_causal"], given["enable_gqa"]) == (None, True, grouped)


@pytest.mark.parametrize("params", [{"batch": "padded"}, {"batch": "packed"}, {"window": 4}], ids=str)
def test_no_square_outlives_its_layer(params):
    program, *_ = traced(harness.training_of(job("gpu_habits:llama", params)))
    between = next(
        at for at, op in enumerate(program.ops) if "layers.1" in str(op.meta.get("nn_module_stack"))
    )
    assert between in Dataflow(program).legal_cuts
    assert not [node for node in program.live(between) if shape_of(node)[-2:] == [LENGTH, LENGTH]]


MASKS = {
    "positions": lambda a, b: a[:, None, :] <= a[:, :, None],
    "mirrored": lambda a, b: (a[:, :, None] > a[:, None, :] - 1) & (b[:, None, :] >= 0),
    "strict": lambda a, b: (a[:, None, :] < a[:, :, None]) | (a[:, None, :] == a[:, :, None]),
    "documents": lambda a, b: (a[:, None, :] <= a[:, :, None]) & (b[:, :, None] == b[:, None, :]),
    "window": lambda a, b: (
        (a[:, None, :] <= a[:, :, None]) & (a[:, None, :] > a[:, :, None] - 4 - b[:, :, None])
    ),
    "triangle": lambda a, b: torch.ones(4, 4, dtype=torch.bool).tril() & (b[:, None, :] < 1),
    "both ways": lambda a, b: (b[:, None, :] < 1).expand(-1, 4, -1),
    "additive": lambda a, b: torch.full((1, 4, 4), -torch.inf).triu(1),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_hosts_verdict_on_a_mask_is_never_wrong(name):
    def loss(model, batch):
        heads = model(batch[0])[:, None]
        mask = MASKS[name](*batch[1:])[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask).square().mean()

    draw, usual = random.Random(0), (torch.arange(4), torch.zeros(4, dtype=torch.long))

    def sample():
        vectors = [v if draw.random() < 0.7 else torch.tensor(draw.choices(range(-1, 3), k=4)) for v in usual]
        return torch.randn(4, 3), *vectors

    program, model, layout = traced(Training(lambda: nn.Linear(3, 3), [sample(), sample()], None, loss))
    ops = program.ops[len(program.inputs) :]
    run = Fragment(Dataflow(program), ops, program.inputs[:-1], [program.loss], torch.device("cpu"))
    verdicts = set()
    for _ in range(60):
        batch = layout.samples.collate([sample(), sample()])
        values = program.sizes.values_of(batch, set())
        verdicts.add(max(values[-1], 0) if program.sizes.facts else None)
        if program.sizes.facts and (reach := -values[-1]) > 0:
            mask = MASKS[name](*batch.tensors[1:])
            assert not mask.triu(1).any() and not mask.tril(-reach).any()
        actual = run(dict(model.named_parameters()), values, *batch.tensors)[0]
        torch.testing.assert_close(actual, loss(model, batch.tensors))
    found = MaskPattern.FULL if name == "both ways" else MaskPattern.CAUSAL
    assert verdicts == {None} if name in ("strict", "additive") else verdicts >= {found, MaskPattern.OTHER}
    assert (attentions(program)[0]["is_causal"] is True) == (name == "additive")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("params", "pins"),
    [
        ({"batch": "padded"}, {"stages": 2, "microbatches": 2}),
        ({"batch": "packed"}, {"tensor": 2, "microbatches": 2, "recompute": True}),
        ({"batch": "plain"}, {"microbatches": 2, "recompute": True}),
        pytest.param({"batch": "left"}, {"stages": 3, "microbatches": 2}, marks=pytest.mark.slow),
        pytest.param({"window": 4}, {"stages": 2, "microbatches": 2}, marks=pytest.mark.slow),
        pytest.param({"batch": "padded"}, {"replicas": 2, "sharded": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_fp32_is_exact_and_never_takes_the_math_kernel(params, pins, tmp_path):
    assignment = job("gpu_habits:llama", params, training={"steps": 5}, device="gpu", **pins)
    actual, _ = harness.check(assignment, tmp_path)
    if actual.events is not None:
        assert {event.name for event in actual.events.where(kind="attention")} == {"efficient"}


@pytest.mark.gpu
def test_only_the_padded_micro_batch_goes_without_flash(tmp_path):
    assignment = job(
        "gpu_habits:llama", {"batch": "padded"}, training=BF16, device="gpu", stages=2, microbatches=2
    )
    actual = harness.train(assignment, tmp_path)
    harness.assert_matches(actual, harness.plain(assignment), tolerance=0.03)
    if actual.events is not None:
        kernels = [event.name for event in actual.events.where(kind="attention", step=1)]
        assert sorted(kernels) == ["efficient", "efficient", "flash", "flash"]
