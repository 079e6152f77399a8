"""Data that keeps state of its own is read as a plain loop reads it, by any replica and after a resume."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

from autostage.runtime.data.layout import infer_layout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.data.single_process import hide_launcher_variables
from autostage.runtime.loader.loader import evaluation_batches
from autostage.runtime.user_code.seeding import seed_host, seeded_entropy
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import drawing_data
from tests.runtime.jobs.drawing_data import DATA_SETS, Calls, Jitter, ShardsItself


def plain(dataset, collate_fn=None):
    """Two epochs in batches of 4."""
    return torch.cat([batch for _ in range(2) for batch in DataLoader(dataset, 4, collate_fn=collate_fn)])


def read(samples, starts, size=4):
    return torch.cat([samples.batch(start, size).tensors[0] for start in starts])


def probed(dataset, collate_fn=None, shuffle=False):
    samples = SampleStream(dataset, collate_fn, 0, shuffle, group_size=4)
    infer_layout(samples).example(2)
    samples.take(0, 3)  # as a trial does
    return samples


@pytest.mark.parametrize("kind", DATA_SETS)
def test_replicas_and_a_resumed_run_get_a_plain_loops_samples(kind):
    make = DATA_SETS[kind]
    expected = plain(make())
    for replica in range(2):
        own = read(probed(make()), range(2 * replica, 24, 4), size=2)
        assert own.equal(expected.view(-1, 2, 2)[:, replica].flatten())
    resumed = probed(make())
    assert resumed.skip_toward(16, seconds=60)
    assert read(resumed, (16, 20)).equal(expected[16:])


@pytest.mark.parametrize("make", [lambda: list(torch.arange(12.0)), DATA_SETS["numpy"]])
def test_a_collate_functions_generator_runs_on_as_in_a_plain_loop(make):
    expected = plain(make(), Jitter())
    assert read(probed(make(), Jitter()), range(0, 24, 4)).equal(expected)
    assert read(probed(make(), Jitter()), (16, 20)).equal(expected[16:])


@pytest.mark.parametrize("kind", ["numpy", "python, nested", "torch, in a closure", "made on first use"])
def test_shuffled_it_is_read_at_any_position_and_never_repeats(kind):
    samples = probed(DATA_SETS[kind](), shuffle=True)
    whole = read(samples, range(0, 24, 4))
    assert not samples.sequential and len(whole.unique()) == 24
    assert read(probed(DATA_SETS[kind](), shuffle=True), (20, 4)).equal(whole[[*range(20, 24), *range(4, 8)]])


def test_the_users_seed_counts_when_shuffled():
    one, other = (read(probed(Calls(random.Random(seed).random), shuffle=True), [0]) for seed in (1, 2))
    assert not one.equal(other)


def test_a_generator_without_a_seed_is_the_same_in_each_process():
    def process():
        seed_host(0)
        with seeded_entropy():
            first, second, third = np.random.default_rng(), np.random.default_rng(), random.Random()
        return first.random(), second.random(), third.random()

    assert process() == process() and len(set(process())) == 3


@pytest.mark.parametrize("make", [lambda: Calls(lambda: torch.rand(())), DATA_SETS["numpy"]])
def test_evaluation_has_samples_of_its_own_and_leaves_trainings_alone(make):
    expected, dataset = read(probed(make()), range(0, 24, 4)), make()
    training = SampleStream(dataset, None, 0, group_size=4)
    evaluation = SampleStream(dataset, None, 0, training_stream=training)
    trained, evaluated = [], []
    for start in range(0, 24, 4):
        trained.append(read(training, [start]))
        evaluated.append([float(sample) for sample in evaluation.one_pass()])
    assert torch.cat(trained).equal(expected)
    assert all(each == evaluated[0] for each in evaluated)
    assert len({*evaluated[0], *expected.tolist()}) == 12 + 24


def test_what_evaluation_collates_does_not_depend_on_the_plan():
    data = list(torch.arange(11.0) * 10)
    samples = SampleStream(data, Jitter(), 0, group_size=4, training_stream=SampleStream(data, None, 0))

    def values(size, replicas):
        shares = (
            evaluation_batches(samples, infer_layout(samples), size, r, replicas) for r in range(replicas)
        )
        return sorted(v for share in shares for batch, n in share if n for v in batch.tensors[0].tolist())

    assert len(values(4, 1)) == 11 and values(4, 1) == values(2, 2) == values(3, 4)


def test_a_data_set_sees_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    hide_launcher_variables()
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        assert SampleStream(ShardsItself(), None, 0).take(0, 12) == list(range(12))
        assert drawing_data.get_rank() == 1
    finally:
        dist.destroy_process_group()


def test_ranks_with_workers_train_on_a_plain_loops_batches_across_a_resume(tmp_path):
    for steps in (2, 5):
        settings = {"steps": steps, "globalBatchSize": 4, "loaderWorkers": 2}
        assignment = job("drawing_data:shards_itself", training=settings, replicas=2)
        actual = harness.train(assignment, tmp_path)
    training = drawing_data.shards_itself()
    batches = iter(plain(training.dataset, training.collate_fn).split(4))
    served = replace(training, collate_fn=lambda _: next(batches))
    harness.assert_matches(actual, harness.plain(assignment, training=served))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_ranks_batches_follow_a_hooks_curriculum(tmp_path):
    assignment = job("drawing_data:curriculum", device="gpu")
    levels = iter(torch.arange(3.0)[:, None].expand(3, 8))
    served = replace(drawing_data.curriculum(), dataset=[0], collate_fn=lambda _: next(levels))
    expected = harness.plain(job("drawing_data:curriculum"), training=served)
    harness.assert_matches(harness.train(assignment, tmp_path), expected)


@pytest.mark.slow
def test_two_launches_hash_and_draw_alike(tmp_path):
    script = (
        "import pathlib, sys; from tests.runtime import harness\n"
        "print(harness.train(harness.job('drawing_data:unseeded'), pathlib.Path(sys.argv[1])).losses)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    one, other = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path / name], cwd=harness.ROOT, env=environment
        )
        for name in "ab"
    )
    assert one == other and one.startswith(b"[")


def test_samples_that_cannot_be_compared_are_read_in_order():
    class Handles(drawing_data.Cursor):
        def __getitem__(self, index):
            return super().__getitem__(index), memoryview(b"")

    def collate(samples):
        return torch.stack([value for value, _ in samples])

    expected = plain(Handles(0), collate)
    assert read(probed(Handles(0), collate), (16, 20)).equal(expected[16:])
