"""Checksums, and Python values that are stored and read without running code."""

import enum
import io
import os
import pickle
import random
import subprocess
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch

from autostage.runtime.checkpoint.formats import version_1
from autostage.runtime.checkpoint.formats.lr_scheduler import load_scheduler_state, plain_scheduler_state
from autostage.runtime.tensor_io.checksum import MODULUS, checksum
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.user_code import plain_values
from tests.runtime.jobs.small_runs import Offset

Pair = namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "WARM COLD")
VALUES = [
    *(None, True, 2**70, 0.1, float("inf"), 1j, "text", b"\0", (1, [2]), {1, 2}, {(1, 2): {"a": None}}),
    *(Counter({3: 2}), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1, 2], 5), torch.Size([2])),
    *(np.float64(0.5), np.arange(6).reshape(2, 3).T, torch.bfloat16, Offset(0.5), Pair(1, 2), Phase.COLD),
    *(torch.arange(6.0).view(2, 3).T, torch.tensor(True), torch.ones(0, 2), torch.ones(2).bfloat16()),
]


def assert_same(actual, expected):
    assert (type(actual), repr(actual)) == (type(expected), repr(expected))


@pytest.mark.parametrize(
    "value", [*VALUES, torch.eye(2).to_sparse(), range(3)], ids=lambda v: type(v).__name__
)
def test_a_value_comes_back_as_it_was(value):
    assert_same(plain_values.loads(plain_values.dumps(value)), value)
    assert_same(plain_values.from_json(plain_values.to_json(value)), value)


def test_generators_go_on_where_they_were():
    generators = random.Random(1), np.random.default_rng(2), np.random.RandomState(3), torch.Generator()

    def draw(python, new, old, torchs):
        return python.random(), new.random(), old.rand(), torch.rand(1, generator=torchs)

    draw(*generators)
    copies = plain_values.loads(plain_values.dumps(generators))
    assert draw(*copies) == draw(*generators)


@pytest.mark.parametrize("kind", [subprocess.Popen, torch.nn.Linear, os.system], ids=str)
def test_nothing_that_acts_is_rebuilt(kind):
    with pytest.raises(plain_values.NotPlain):
        plain_values.from_json({"object": [kind.__module__, kind.__name__, {"dict": []}]})


def as_version_1(value, schedule=None):
    stored = pickle.dumps((pickle.dumps(schedule), pickle.dumps(schedule), {("", "a"): pickle.dumps(value)}))
    return version_1._values(stored, torch.device("cpu"))


def test_version_1s_pickles_give_the_same_values():
    for actual, expected in zip(as_version_1(VALUES)["changed"]["", "a"], VALUES, strict=True):
        assert_same(actual, expected)


def test_version_1s_pickles_are_not_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class InsideATensor:
        def __reduce__(self):
            torch.save(Planted(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
            return torch.storage._load_from_bytes, (file.getvalue(),)

    for value in (Planted(), InsideATensor()):
        with pytest.raises(ValueError, match="would run"):
            as_version_1(value)
    assert not (tmp_path / "ran").exists()


class Wrapping(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.inner = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
        super().__init__(optimizer)

    def step(self):
        self.inner.step()


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("version", [1, 2])
def test_a_scheduler_inside_another_still_steers_the_optimizer(version):
    saved, resumed = (Wrapping(torch.optim.SGD([torch.zeros(1)], lr=1.0)) for _ in range(2))
    saved.step()
    state = saved.state_dict()
    state = as_version_1(None, state)["schedule"] if version == 1 else plain_scheduler_state(state)
    load_scheduler_state(resumed, plain_values.loads(plain_values.dumps(state)))
    resumed.step()
    assert resumed.optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(), (300_001,), (7, 5, 3)], ids=str)
def test_a_checksum_is_the_sum_of_its_pieces_and_shows_any_change(shape, dtype):
    tensor, draw = torch.randn(shape).relu().to(dtype), random.Random(0)
    whole = checksum(tensor, [0] * len(shape))
    pieces = [TensorPiece.whole("", tensor)]
    for dimension, size in enumerate(shape):
        cut = draw.randrange(1, size)
        pieces = [p.narrow(dimension, *part) for p in pieces for part in ((0, cut), (cut, size - cut))]
    assert sum(checksum(piece.values, piece.offsets) for piece in pieces) % MODULUS == whole
    for _ in range(5):
        damaged = tensor.clone().view(-1).view(torch.uint8)
        damaged[draw.randrange(len(damaged))] ^= 1 if dtype == torch.bool else 1 << draw.randrange(8)
        assert checksum(damaged.view(dtype).view(shape), [0] * len(shape)) != whole
    assert not shape or checksum(tensor.roll(1, 0), [0] * len(shape)) != whole
