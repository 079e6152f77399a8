"""LoRA, DPO and packed rows train under every kind of plan as they do in a plain loop."""

import pytest
import torch

from autostage.runtime.model.recompute import recompute_blocks
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import preferences

slow = pytest.mark.slow
STAGES, REPLICAS = {"stages": 2, "microbatches": 2}, {"replicas": 2, "microbatches": 2}
SHARDED, TENSOR = REPLICAS | {"sharded": True}, {"tensor": 2}


def check(name, params, pins, folder, tolerance=harness.TOLERANCE, replan=None, **settings):
    """Compares the trained weights only, which is all that an adapter's output holds."""
    assignment = job(f"preferences:{name}", params, training={"steps": 5} | settings, **pins)
    plan = replan(assignment) if replan else None
    actual, expected = harness.train(assignment, folder, plan), harness.plain(assignment)
    torch.testing.assert_close(actual.losses, expected.losses, rtol=tolerance, atol=0)
    trained = {name for name, weight in expected.model.named_parameters() if weight.requires_grad}
    expected.initial = {name: expected.initial[name] for name in trained}
    saved = {name.replace(".default", ""): weight for name, weight in actual.weights.items()}
    actual.weights = {name: saved[name.replace(".default", "")] for name in trained}
    assert harness.update_error(actual, expected) < tolerance
    return assignment


@pytest.mark.parametrize(
    ("params", "pins"),
    [
        ({"reference": "disabled"}, STAGES),
        pytest.param({"reference": "disabled"}, SHARDED, marks=slow),
        pytest.param({"reference": "disabled", "policy_first": True}, TENSOR, marks=slow),
        pytest.param({"reference": "second", "policy_first": True}, SHARDED, marks=slow),
        pytest.param({"reference": "second", "collator": "apart"}, REPLICAS, marks=slow),
        pytest.param({"reference": "closure"}, STAGES, marks=slow),
    ],
    ids=str,
)
def test_dpo(params, pins, tmp_path):
    graph = harness.graph_of(check("dpo", params, pins, tmp_path))
    if params["reference"] != "closure":  # One cut can then give each stage one layer, for both passes.
        read = (graph.parameters[index].name for op in graph.ops for index in op.parameters)
        layers = [name.split("layers.")[1][0] for name in read if "layers." in name]
        assert layers == sorted(layers)


@slow
@pytest.mark.parametrize(
    ("params", "pins"),
    [
        ({"checkpointing": "usual", "rows": "packed"}, SHARDED),
        ({"rows": "packed"}, STAGES),
        ({"rows": "one row"}, REPLICAS),
    ],
    ids=str,
)
def test_lora(params, pins, tmp_path):
    assignment = check("lora", params, pins, tmp_path)
    if "rows" in params:
        training = harness.training_of(assignment)
        alone = preferences.document_by_document(training.model(), training.dataset[:8])
        assert harness.read_metrics(tmp_path)[0]["loss"] == pytest.approx(alone.item(), rel=1e-5)


@slow
def test_a_first_stage_without_trainable_weights(tmp_path):
    def cut_before_the_adapter(assignment):
        first = next(at for at, op in enumerate(harness.graph_of(assignment).ops) if "layers.1" in op.module)
        return harness.cut_at(harness.plan_of(assignment), first)

    params = {"checkpointing": "reentrant", "layers_to_transform": [1], "target_modules": ["v_proj"]}
    check("lora", params, STAGES | REPLICAS | {"schedule": "1f1b"}, tmp_path, replan=cut_before_the_adapter)


@slow
@pytest.mark.gpu
def test_a_reference_in_a_closure_reaches_the_gpu(tmp_path):
    on_cpu, on_gpu = (job("preferences:dpo", {"reference": "closure"}, device=d) for d in ("cpu", "gpu"))
    harness.assert_matches(harness.train(on_gpu, tmp_path), harness.plain(on_cpu))


@slow
def test_a_bf16_base_with_fp32_adapters(tmp_path):
    check("lora", {"dtype": "bfloat16"}, TENSOR, tmp_path, tolerance=5e-2, steps=1)


@slow
def test_tensor_parallelism_divides_the_base_weights_whatever_the_rank():
    assignment = job("preferences:lora", {"dtype": "bfloat16", "lora_dropout": 0.1, "r": 4})
    graph = trace(harness.training_of(assignment), assignment.spec)
    assert len(graph.tensor_blocks) == 4
    assert all(weight.tensor_sharded for weight in graph.parameters if "base_layer" in weight.name)


@pytest.mark.parametrize("reference", ["disabled", "second"])
def test_a_recomputed_block_has_the_adapter_of_its_own_pass(reference):
    training, gradients = preferences.dpo(reference, with_gradient=True), []
    for recomputes in (False, True):
        model = training.model().train()
        if recomputes:
            recompute_blocks(model)
        training.loss(model, training.collate_fn(training.dataset[:2])).backward()
        gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
    torch.testing.assert_close(*gradients)


@slow
def test_a_reference_with_a_gradient_under_sharding_and_recomputation(tmp_path):
    check("dpo", {"reference": "second", "with_gradient": True}, SHARDED | {"recompute": True}, tmp_path)


def test_a_weight_gets_no_gradient_from_where_the_pass_froze_it(tmp_path):
    harness.check(job("preferences:adversarial", training={"steps": 5}, **STAGES), tmp_path)
