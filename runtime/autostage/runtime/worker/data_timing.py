"""Times a job's data set the way training reads it. It runs in a child of the launcher."""

import time

import torch

from autostage.api.documents.assignment import Assignment
from autostage.runtime.data.cost import DataCost
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.entrypoint import load_training
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.tracer.trace import training_layout

_BUDGET_SECONDS = 0.5
_MOST_SAMPLES = 2048
_LARGEST_READ = 16


def time_job_data(_launcher: LauncherPipe, assignment: Assignment) -> DataCost:
    torch.set_num_threads(1)  # as in a loader worker
    keep_freed_memory()
    return time_data(training_layout(load_training(assignment), assignment.spec))


def time_data(layout: BatchLayout) -> DataCost:
    samples = layout.samples
    samples.take(0, 1)  # The first read opens files and shuffles.
    count, size, size_bytes = 0, 2, 0
    began, cpu_began = time.perf_counter(), time.process_time()
    while not count or (count < _MOST_SAMPLES and time.perf_counter() - began < _BUDGET_SECONDS):
        batch = samples.collate(samples.take(1 + count, size), 1 + count)
        size_bytes += sum(tensor.nbytes for tensor in batch.tensors)
        count, size = count + size, min(2 * size, _LARGEST_READ)
    return DataCost(
        sample_seconds=(time.perf_counter() - began) / count,
        sample_cpu_seconds=(time.process_time() - cpu_began) / count,
        sample_bytes=size_bytes // count,
        samples=None if samples.sequential else samples.length,
        collated_whole=samples.collate_fn is not None and layout.sliceable and not samples.collates_apart,
    )
