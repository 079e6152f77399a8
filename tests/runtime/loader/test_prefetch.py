"""A GPU rank's batches are loaded ahead in a process, and are those that it would have read itself."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import infer_layout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.loader.loader import training_batches
from autostage.runtime.loader.packing import PackedBatches
from autostage.runtime.user_code.plain_numbers import HeldNumber

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@pytest.fixture(autouse=True)
def pinned(monkeypatch):
    blocks = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: blocks.append(self.clone()) or blocks[-1])
    return blocks


class Indexed:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.tensor([self.read(index)], dtype=torch.float64)


class Streamed:
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return (torch.tensor([self.read(index)], dtype=torch.float64) for index in range(10))


def batches(dataset, device="gpu", starts=range(0, 16, 4), patience=600):
    plan = SimpleNamespace(device_type=device, streams=False, microbatches=2, pass_sizes=[2, 2])
    settings = TrainingSettings(steps=4, global_batch_size=4, peer_timeout_seconds=patience)
    return training_batches(infer_layout(SampleStream(dataset, None, 0)), settings, plan, 0, starts)


def values(steps):
    return [value for step in steps for batch in step for value in batch.tensors[0].flatten().tolist()]


@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_samples_and_the_steps_own_random_numbers_are_unchanged(kind, pinned):
    dataset = kind(lambda index: index + random.random() + torch.rand(()).item())
    expected, steps = values(batches(dataset, "cpu")), []
    for step in batches(dataset):
        torch.manual_seed(7)
        time.sleep(0.02)
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))
        assert step[1].tensors[0].untyped_storage().data_ptr() in [block.data_ptr() for block in pinned]
        steps.append(step)
    assert values(steps) == expected
    assert values(batches(dataset, starts=range(8, 16, 4))) == expected[8:]


def test_the_loader_runs_ahead_but_only_two_steps():
    read = torch.zeros(400).share_memory_()
    steps = batches(Indexed(lambda index: read[index].add_(1).item()), starts=range(0, 400, 4))
    read.zero_()
    next(steps)
    deadline = time.monotonic() + 60
    while not read[11] and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.2)
    assert read.tolist() == [1] * 12 + [0] * 388


def test_a_data_set_that_fails_in_a_fork_is_read_by_the_rank():
    rank = os.getpid()
    assert values(batches(Indexed(lambda index: index / (os.getpid() == rank)))) == list(range(16))


def test_the_rank_takes_over_from_a_loader_that_fails_later():
    rank = os.getpid()
    dataset = Indexed(lambda index: index / (index < 9 or os.getpid() == rank))
    assert values(batches(dataset)) == list(range(16))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_iterator_is_not_forked(workers):
    samples = SampleStream(Streamed(lambda index: index + 100 * os.getpid()), None, 0)
    layout = infer_layout(samples)
    assert samples.skip_toward(4, seconds=60)
    plan = SimpleNamespace(device_type="gpu", streams=False, microbatches=1, pass_sizes=[4])
    settings = TrainingSettings(steps=2, global_batch_size=4, loader_workers=workers)
    read = values(training_batches(layout, settings, plan, 0, range(4, 8, 4)))
    assert read == [index + 100 * os.getpid() for index in range(4, 8)]


@pytest.mark.slow
def test_a_data_set_whose_threads_a_fork_lacks_is_read_by_the_rank():
    with ThreadPoolExecutor(1) as pool:
        dataset = Indexed(lambda index: pool.submit(float, index).result(timeout=3))
        assert values(batches(dataset, patience=1)) == list(range(16))


@pytest.mark.parametrize("bad", [1, 9])
def test_an_error_names_the_users_line(bad):
    with pytest.raises(UserError, match=r"data set failed at test_prefetch.py:\d+ .*ZeroDivisionError"):
        list(batches(Indexed(lambda index: 1 / (index - bad))))


def test_the_loader_does_not_move_the_ranks_place_in_a_file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(256)) * 2)
    with (tmp_path / "data").open("rb", buffering=0) as file:
        steps = batches(Indexed(lambda index: file.seek(index) * 0 + file.read(1)[0]))
        file.seek(99)
        assert values(steps) == list(range(16))
        assert file.tell() == 99


def test_packing_keeps_values_layouts_and_whatever_is_no_plain_tensor():
    images = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    tensors = [torch.tensor([True]), images[2:], torch.tensor(1.5).double(), torch.arange(9)[::2]]
    tensors += [torch.ones(1).expand(5), torch.empty(0, 2), torch.eye(2).to_sparse()]
    (batch,) = PackedBatches.of([Batch.of({"tensors": tensors, "names": ["a"]})]).unpack()
    torch.testing.assert_close(batch.rebuild()["tensors"], tensors, rtol=0, atol=0)
    assert batch.rebuild()["names"] == ["a"] and batch.tensors[1].stride() == images.stride()


def test_workers_are_forked_anew_when_training_changes_the_data_set():
    dataset = Indexed(lambda _: dataset.level + (os.getpid() != rank) / 2)
    dataset.level, rank = 0, os.getpid()
    layout = infer_layout(SampleStream(dataset, None, 0))
    layout.samples.changed_by_training = [HeldNumber(vars(dataset), "level", 0)]
    plan = SimpleNamespace(device_type="cpu", streams=False, microbatches=1, pass_sizes=[1])
    settings, read = TrainingSettings(steps=40, global_batch_size=1, loader_workers=2), []
    for step, batch in enumerate(training_batches(layout, settings, plan, 0, range(40)), 1):
        read += values([batch])
        dataset.level += step in (30, 33)
    assert read == [0.5] * 30 + [1.5] * 3 + [2] * 7
