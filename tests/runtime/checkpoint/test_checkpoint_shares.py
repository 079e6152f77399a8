"""Each rank reads and writes only its share, and a slow volume is no hang."""

import json
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_model

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.opening import read_checkpoint
from autostage.runtime.checkpoint.formats.version_1 import Version1Reader
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.replicated import divide
from benchmarks import checkpoints
from benchmarks.checkpoints import PLANS, RANKS, most, over_share
from tests.runtime import harness
from tests.runtime.harness import check, job

SIZES = {"width": 128, "layers": 8}
WEIGHT_BYTES = sum(parameter.nbytes for parameter in checkpoints.model(**SIZES).parameters())


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    harness.start(job("regressions:wide").spec)
    return checkpoints.Trials(tmp_path_factory.mktemp("counts"), **SIZES)


def test_each_rank_reads_and_writes_its_share_under_changing_plans(trials, tmp_path):
    weights, output = str(tmp_path / "start.safetensors"), tmp_path / "out"
    save_model(checkpoints.model(**SIZES), weights)
    for steps, plan in enumerate(["tensor 4", "DDP", "FSDP", "2 stages x 2 replicas"], 1):
        counts = trials.run(PLANS[plan], output, {"steps": steps}, weights=weights)
        assert sum(rank["share"] for rank in counts) == WEIGHT_BYTES
        assert 1 <= over_share(counts, "load read", 1 if steps == 1 else 3) < 1.2
        assert 1 <= over_share(counts, "checkpoint written", 3) < 1.2
        assert 1 <= over_share(counts, "model written") < 1.2
        files = json.loads((output / "model" / "model.safetensors.index.json").read_text())["weight_map"]
        state = {key: load_file(output / "model" / file)[key] for key, file in files.items()}
        checkpoints.model(**SIZES).load_state_dict(state, strict=True)


@pytest.mark.slow
def test_a_save_that_takes_five_peer_timeouts_commits(trials, tmp_path):
    seconds = 3
    rate = 3 * WEIGHT_BYTES / RANKS / (5 * seconds)
    counts = trials.run(PLANS["DDP"], tmp_path, {"peerTimeoutSeconds": seconds}, bytes_per_second=rate)
    assert most(counts, "wait milliseconds") > 4500 * seconds
    assert (tmp_path / "checkpoints" / "step-00000001").exists() and (tmp_path / "model").exists()


@pytest.mark.slow
def test_a_write_that_hangs_is_caught_and_its_rank_named(tmp_path):
    settings = {"steps": 1, "peerTimeoutSeconds": 4}
    with pytest.raises(UserError, match="rank 1 is stuck writing a checkpoint"):
        harness.train(
            job("faults:hanging_while_saving", {"rank": 1}, training=settings, replicas=2), tmp_path
        )
    assert not list(tmp_path.glob("checkpoints/step-*"))


@pytest.mark.parametrize("shape", [(6_000_001,), (1, 3, 500_003), (50_257, 24), (7, 5, 11, 3001)], ids=str)
def test_one_large_tensor_is_divided_evenly_and_wholly(shape):
    tensors = [torch.zeros(size) for size in ((), (0, 3), (5,), shape, (700, 3))]
    for count in (1, 3, 8):
        parts = divide([TensorPiece.whole(str(index), tensor) for index, tensor in enumerate(tensors)], count)
        sizes = [sum(piece.values.nbytes for piece in part) for part in parts]
        assert max(sizes) < 1.03 * sum(sizes) / count
        for piece in (piece for part in parts for piece in part):
            piece.within(tensors[int(piece.key)]).add_(1)
    assert all(tensor.eq(3).all() for tensor in tensors)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_part_of_what_torch_saved_is_read_without_the_rest(tmp_path):
    tensors = {
        "plain": torch.randn(300, 400),
        "transposed": torch.randn(40, 30).bfloat16().T,
        "channels last": torch.randn(6, 5, 4, 3).to(memory_format=torch.channels_last),
        "flags": torch.randn(9) > 0,
        "scalar": torch.tensor(3),
    }
    dcp.save({**tensors, "object": ([1, 2],)}, checkpoint_id=tmp_path, no_dist=True)
    reader, draw = Version1Reader(tmp_path), random.Random(0)
    assert reader.read_object("object", torch.device("cpu")) == [1, 2]
    for key, tensor in list(tensors.items()) * 5:
        piece = TensorPiece.whole(key, torch.zeros_like(tensor, memory_format=torch.contiguous_format))
        for dimension, size in enumerate(tensor.shape):
            start = draw.randrange(size) * draw.randrange(2)
            piece = piece.narrow(dimension, start, draw.choice([size - start, draw.randint(1, size - start)]))
        before = checkpoints.read_bytes()
        reader.read(piece, lambda: None)
        assert piece.values.equal(piece.within(tensor))
        assert (
            key != "plain"
            or piece.values.nbytes < 1e4
            or checkpoints.read_bytes() - before < piece.values.nbytes + 2e4
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.quick_cases(1)
def test_sharded_and_divided_tensors_are_saved_and_resumed(device, tmp_path):
    plans = [
        {"replicas": 2, "tensor": 2, "sharded": True},
        {"stages": 2, "tensor": 2},
        {"replicas": 2, "sharded": True},
    ]
    for steps, pins in enumerate(plans, 1):
        assignment = job("uneven_weights:uneven", training={"steps": steps}, device=device, **pins)
        actual, expected = check(assignment, tmp_path)
        # A new thread's device is the pod's first GPU, where a CUDA call would open another context.
        assert {event.thread for event in actual.events or () if event.kind != "transfer"} <= {"MainThread"}
    assert actual.weights["noise"].equal(expected.weights["noise"])
    saved = read_checkpoint(tmp_path / "checkpoints" / "step-00000003")
    assert saved["model/embedding.weight"].equal(actual.weights["head.weight"])


def test_the_buffers_that_other_replicas_write_are_those_of_one_process(tmp_path):
    assignment = job("uneven_weights:with_statistics", training={"steps": 1, "microBatchSize": 4}, replicas=2)
    result = harness.train(assignment, tmp_path)
    training = harness.training_of(assignment)
    torch.manual_seed(0)
    first = training.model()
    first(training.dataset[:4])
    first(training.dataset[4:8])
    saved = read_checkpoint(tmp_path / "checkpoints" / "step-00000001")
    for name, buffer in first.named_buffers():
        torch.testing.assert_close([saved[f"model/{name}"], result.weights[name]], [buffer, buffer])
