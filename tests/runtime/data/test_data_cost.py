"""The predicted wait for data, against the loader that training uses."""

import pytest
import torch

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.cost import DataCost
from autostage.runtime.data.layout import infer_layout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.loader.loader import training_batches
from autostage.runtime.worker.data_timing import time_data

PLAN = Plan.model_construct(
    device_type="cpu", replicas=4, microbatches=2, micro_batch_size=2, step_seconds=1.0
)


class Counted:
    reads = 0

    def read(self):
        self.reads += 1
        return torch.ones(3)


class Indexed(Counted):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.read()


class Stream(Counted):
    def __iter__(self):
        return (self.read() for _ in range(100))


@pytest.mark.parametrize("kind", [Indexed, Stream])
@pytest.mark.parametrize("collate_fn", [None, torch.stack])
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_replica_reads_as_many_samples_as_predicted(kind, collate_fn, micro_batch_size):
    dataset, settings = (
        kind(),
        TrainingSettings(steps=3, global_batch_size=16, micro_batch_size=micro_batch_size),
    )
    layout = infer_layout(SampleStream(dataset, collate_fn, seed=0))
    cost = time_data(layout)
    assert (cost.sample_bytes, cost.samples) == (12, 100 if kind is Indexed else None)
    steps = training_batches(layout, settings, PLAN, 1, range(0, 48, 16))
    next(steps)
    dataset.reads = 0
    next(steps)
    assert dataset.reads == cost.samples_read(settings, PLAN)


@pytest.mark.parametrize(
    ("workers", "cpu_seconds", "samples", "wait_seconds"),
    [
        (0, 0, 100, 8),  # A replica's 4 samples come before the step,
        (1, 0, 100, 7),  # or load during it.
        (4, 0, 100, 1),
        (16, 0, 100, 0),
        (16, 2, 100, 3),  # The workers have 2 cores.
        (16, 0, None, 31),  # One worker reads all 16 samples of a stream.
    ],
)
def test_workers_hide_loading_as_far_as_their_cores_allow(workers, cpu_seconds, samples, wait_seconds):
    settings = TrainingSettings(steps=1, global_batch_size=16, loader_workers=workers)
    assert DataCost(2, cpu_seconds, 0, samples, False).wait_seconds(settings, PLAN, cores=2) == wait_seconds
