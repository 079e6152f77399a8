"""The fusions find their ops, and the fused program computes what the user's module does."""

from collections import Counter

import pytest
import torch
from torch.utils.data import default_collate

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import find_tensor_blocks
from autostage.runtime.capture.export.exporter import LossExporter, host_autocast
from autostage.runtime.capture.program import arguments, kind, shape_of, tensors, value
from autostage.runtime.division.proof.propagation import propagate
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.parallel.chunks.fragments import Fragment
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.tracer.trace import capture, training_layout
from tests.runtime.harness import job
from tests.runtime.jobs import fusible_models
from tests.runtime.jobs.fusible_models import CLASSES

SLOW = pytest.mark.slow


def checked(training, precision="fp32", device="cpu", tolerance=None):
    """Returns the fused program, once a pass of it has matched the module's."""
    settings = {"fuse": True, "precision": precision, "microBatchSize": 4}
    spec = job("fusible_models:hand_written", training=settings).spec
    spec.devices.type = device
    torch.manual_seed(0)
    model, layout = training.model(), training_layout(training, spec)
    program, _ = capture(LossExporter.of_job(training, model, layout, spec), spec)
    dataflow, rows = Dataflow(program), [training.dataset[index] for index in range(3, 7)]
    batch, named = layout.samples.collate(rows), program.named
    sizes, counter = program.sizes.values_of(batch, set()), LabelCounter(dataflow, model)
    scales = counter.reciprocals(counter(batch, sizes)).float()
    ops = program.ops[len(program.inputs) :]
    results = [op for op in ops if tensors(op) and isinstance(value(op), torch.Tensor)]
    run = Fragment(dataflow, ops, program.inputs, results, torch.device("cpu"))
    with host_autocast(precision, device):
        actual = dict(zip(results, run(state_tensors(model), sizes, *batch.tensors, scales), strict=True))
    with host_autocast(precision, device):
        expected = training.compute_result(model, (training.collate_fn or default_collate)(rows))
    for op, tensor in actual.items():
        if tensor is not None and all(map(program.sizes.is_known, value(op).shape)):
            assert (list(tensor.shape), tensor.dtype) == (
                program.sizes.shape(value(op), sizes),
                value(op).dtype,
            ), op
    expected = expected if named else {"loss": expected}
    tolerance = tolerance or (1e-5 if precision == "fp32" else 4e-2)
    for name, node in {**named, "loss": program.loss}.items():
        torch.testing.assert_close(actual[node], expected[name], rtol=tolerance, atol=0)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ours, theirs = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)])
        for loss in (actual[program.loss], expected["loss"])
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert {kind(each.op) for each in propagate(dataflow, layout.batch_dimensions).couplings} <= {
        "gradient_hook"
    }
    return program


def kinds(program):
    return Counter(map(kind, program.ops))


def whole_logits(program):
    return [op for op in program.ops if isinstance(value(op), torch.Tensor) and CLASSES in shape_of(op)[1:]]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=SLOW)])
@pytest.mark.parametrize(
    ("loss", "heads", "is_summed"),
    [
        ("shifted", 1, True),
        ("gathered", 1, False),
        ("accuracy_first", 1, True),
        pytest.param("capped", 1, True, marks=SLOW),
        pytest.param("classes_second", 1, True, marks=SLOW),
        pytest.param("weighted", 1, False, marks=SLOW),
        pytest.param("likelihood", 1, True, marks=SLOW),
        pytest.param("selected", 1, True, marks=SLOW),
        pytest.param("accuracy_apart", 3, True, marks=SLOW),
        pytest.param("in_fp32", 1, True, marks=SLOW),
    ],
)
def test_no_whole_logits_are_left(loss, heads, is_summed, precision):
    program = checked(fusible_models.hand_written(loss, ragged=True), precision)
    assert not whole_logits(program)
    assert [kinds(program)[name] for name in ("head_loss", "scaled_rms_norm", "gated_activation")] == [
        heads,
        2,
        1,
    ]
    (trained,) = (op for op in Dataflow(program).needs_grad if kind(op) == "head_loss")
    assert arguments(trained)["is_summed"] == is_summed


@SLOW
def test_a_hook_on_a_cast_still_gets_its_gradient():
    assert kinds(checked(fusible_models.hand_written("hooked"), tolerance=1e-2))["scaled_rms_norm"] == 3


@pytest.mark.parametrize(
    "loss", ["ruled_out", *(pytest.param(n, marks=SLOW) for n in ("bias_alone", "odd_gains"))]
)
def test_masks_and_stopped_gradients_keep_their_effect(loss):
    assert kinds(checked(fusible_models.hand_written(loss)))["head_loss"] == (loss != "bias_alone")


@SLOW
def test_a_logged_value_still_gets_the_logits_that_it_reads():
    program = checked(fusible_models.hand_written("logged_logits"))
    assert kinds(program)["head_loss"] == 1
    assert program.side_ops.issuperset(whole_logits(program))


@pytest.mark.parametrize(
    "loss",
    [
        "with_penalty",
        *(pytest.param(n, marks=SLOW) for n in ("changed_in_place", "class_weights", "fewer_classes")),
    ],
)
def test_a_head_stays_whole_if_its_loss_needs_more(loss):
    assert not kinds(checked(fusible_models.hand_written(loss)))["head_loss"]


@pytest.mark.parametrize(
    ("family", "options", "precision", "norms", "rotations"),
    [
        ("qwen3", {}, "bf16", 5, 2),
        pytest.param("llama", {"ragged": True}, "fp32", 3, 2, marks=SLOW),
        pytest.param("llama", {"lora": True, "dtype": "bfloat16"}, "bf16", 3, 2, marks=SLOW),
        pytest.param("gemma2", {"final_logit_softcapping": 3.0}, "fp32", 5, 2, marks=SLOW),
        pytest.param("gpt2", {}, "fp32", 0, 0, marks=SLOW),
    ],
)
def test_a_transformer_is_fused_and_keeps_its_tensor_blocks(family, options, precision, norms, rotations):
    program = checked(fusible_models.transformer(family, **options), precision, "gpu")
    assert not whole_logits(program)
    names = ("head_loss", "scaled_rms_norm", "rotary_embedding", "gated_activation")
    assert [kinds(program)[name] for name in names] == [1, norms, rotations, int(family != "gpt2")]
    assert sum(bool(block.values) for block in find_tensor_blocks(program)) == 2
    if precision == "bf16":  # No product has a copy of its own to make and to keep.
        inputs = (op.args[0] for op in program.ops if kind(op) == "linear")
        assert {value(node).dtype for node in inputs} == {torch.bfloat16}
