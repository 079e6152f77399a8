"""What a GPU rank has set up by its first step: pinned batches from a loader, the allocator, NCCL."""

import os
from dataclasses import replace

import pytest
import torch

from autostage.runtime.cuda.gpus import missing_gpu
from autostage.runtime.data.batch import Batch
from autostage.runtime.host.interfaces import use_interface_of
from tests.runtime import harness
from tests.runtime.jobs import language_models


def inspected():
    """Fails in a rank that lacks any of it."""
    training, to = language_models.augmented(), Batch.to

    def checked(batch, device):
        if torch.distributed.is_initialized() and device.type == "cuda":
            assert all(tensor.is_pinned() for tensor in batch.tensors)
            assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
        return to(batch, device)

    def optimizer(named):
        Batch.to = checked
        return training.optimizer(named)

    return replace(training, optimizer=optimizer)


@pytest.mark.gpu
def test_batches_come_pinned_and_as_a_cpu_rank_reads_them(tmp_path):
    settings = {"shuffle": True}
    expected = harness.train(harness.job("language_models:augmented", training=settings), tmp_path / "cpu")
    assignment = harness.job(
        "tests.runtime.worker.test_gpu_start:inspected", training=settings, device="gpu", replicas=2
    )
    actual = harness.train(assignment, tmp_path / "gpu")
    assert actual.losses == pytest.approx(expected.losses, rel=harness.TOLERANCE)
    if actual.events is not None:
        assert "communicators.py" in actual.events.where(kind="transfer", rank=1)[0].caller


def test_gloo_and_nccl_take_the_interface_of_the_pods_address_unless_told(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "net1"})
    use_interface_of("")
    assert len(os.environ) == 1
    use_interface_of("127.0.0.1")
    assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo") and os.environ["NCCL_SOCKET_IFNAME"] == "net1"


@pytest.mark.parametrize(("is_built", "reason"), [(False, "BadSetup"), (True, "NoGPU")])
def test_a_missing_gpu_is_the_nodes_fault_only_if_torch_has_cuda(is_built, reason, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    assert missing_gpu(0).reason == reason
