"""The CUDA and NCCL path. These skip without a GPU, and those with several ranks without enough."""

import random

import pytest
import torch

from autostage.runtime.capture.dataflow import Dataflow
from autostage.runtime.capture.export import Tracer
from autostage.runtime.capture.trace import training_layout
from autostage.runtime.masked_means import reciprocal
from autostage.runtime.model.hollow import build_whole
from autostage.runtime.model.weights import state_tensors
from autostage.runtime.parallel.chunk import Chunk, Shape
from autostage.runtime.parallel.label_counts import LabelCounter
from autostage.runtime.parallel.wiring import Wiring
from tests.runtime import harness, zoo
from tests.runtime.branched_plans import random_plan
from tests.runtime.harness import job

# cuDNN convolutions and recurrent layers round to TF32 by default, and the reference is the CPU's.
TOLERANCE = 1e-2


def on_gpus(assignment):
    if assignment.spec.pinned_devices > torch.cuda.device_count():
        pytest.skip(f"needs {assignment.spec.pinned_devices} GPUs")
    assignment.spec.devices.type = "gpu"
    return assignment


def two_chunks(family, device):
    """Runs a model cut in the middle, in this process. Returns its loss and what the plain model needs."""
    assignment = job(f"zoo:{family}")
    training = harness.training_of(assignment)
    model, layout = build_whole(training.model, 0), training_layout(training, assignment.spec)
    program = Tracer(training, model, layout, "fp32").trace()
    dataflow, batch = Dataflow(program), layout.samples.collate(training.dataset[:4])
    values = program.sizes.values_of(batch, set())
    scales = reciprocal(LabelCounter(dataflow)(batch, values)).to(device, torch.float32)
    live, cut = (*batch.to(device).tensors, scales), dataflow.legal_cuts[len(dataflow.legal_cuts) // 2]
    model.to(device)
    wiring = Wiring(dataflow, [0, cut, len(program.ops)], branched=False)
    for index in range(2):
        chunk = Chunk(wiring, index, device, "fp32")
        chunk.bind(state_tensors(model))
        live = chunk(*live, shape=Shape(values))
    return live[0], model, training


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_chunk_traced_on_the_cpu_makes_its_tensors_on_another_device(family):
    assert two_chunks(family, torch.device("meta"))[0].is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_chunks_give_the_plain_gradients_on_cuda(family):
    loss, model, training = two_chunks(family, torch.device("cuda"))
    loss.backward()
    plain = build_whole(training.model, 0)
    harness.plain_loss(training, plain, training.dataset[:4]).backward()
    actual, expected = (
        torch.cat([p.grad.flatten().cpu() for p in m.parameters() if p.grad is not None])
        for m in (model, plain)
    )
    assert (actual - expected).norm() < TOLERANCE * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pins",
    [
        {"microbatches": 2},
        {"stages": 2, "schedule": "1f1b"},
        {"stages": 2, "schedule": "interleaved"},
        {"stages": 2, "schedule": "zero-bubble"},
        {"replicas": 2},
        {"replicas": 2, "sharded": True},
        {"tensor": 2},
        {"stages": 2, "replicas": 2},
    ],
    ids=str,
)
def test_training_and_resuming_over_nccl(pins, tmp_path):
    for steps in (2, 4):
        settings = {"steps": steps, "maxGradNorm": 0.3}
        assignment = on_gpus(
            job("language_models:language_model", {"evaluate": True}, training=settings, **pins)
        )
        harness.assert_matches(harness.train(assignment, tmp_path), harness.plain(assignment), TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("family", zoo.BRANCHED)
@pytest.mark.parametrize(
    "pins", [{"stages": 2}, {"stages": 3, "schedule": "zero-bubble"}, {"stages": 2, "replicas": 2}], ids=str
)
def test_branched_plans_over_nccl(family, pins, tmp_path):
    assignment = on_gpus(job(f"zoo:{family}", microbatches=2, **pins))
    plan = random_plan(harness.graph_of(assignment), assignment.spec, random.Random(0), chunks=12)
    expected = harness.plain(assignment, plan.micro_batch_size)
    harness.assert_matches(harness.train(assignment, tmp_path, plan), expected, TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [1, 2])
def test_bf16_on_cuda(stages, tmp_path):
    assignment = on_gpus(job("zoo:llama", training={"precision": "bf16"}, stages=stages))
    harness.assert_matches(
        harness.train(assignment, tmp_path), harness.plain(job("zoo:llama")), tolerance=0.1
    )
