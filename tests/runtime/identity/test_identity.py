"""What makes a job another run, and what does not."""

import importlib
import os
import random
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from autostage.api.errors import UserError
from autostage.runtime.identity.code import module_digests
from autostage.runtime.identity.job import IdentifiedJob
from tests.runtime import harness
from tests.runtime.jobs import small_runs
from tests.runtime.jobs.unrepeatable_data import Reshuffled

CODE = {
    "my_job.py": "import my_data\ndef job():\n    from my_parts import net\n",
    "my_data.py": "SIZE = 8\n",
    "my_parts/__init__.py": "",
    "my_parts/net.py": "from .layers import WIDTH\n",
    "my_parts/layers.py": "WIDTH = 4\n",
    "my_plots.py": "COLOUR = 'red'\n",
}


@pytest.mark.parametrize(
    ("name", "text", "changed"),
    [
        ("my_data.py", "SIZE = 9\n", {"my_data"}),
        ("my_parts/layers.py", "WIDTH = 5\n", {"my_parts.layers"}),
        ("my_data.py", '"""Data."""\nSIZE = (8)  # rows\nif __name__ == "__main__":\n    print()\n', set()),
        ("my_plots.py", "COLOUR = 'blue'\n", set()),
    ],
)
@pytest.mark.quick_cases(2)
def test_code_is_what_the_entrypoint_imports(name, text, changed, tmp_path, monkeypatch):
    (tmp_path / "my_parts").mkdir()
    for file, source in CODE.items():
        (tmp_path / file).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_job")
    try:
        before = module_digests("my_job:job")
        (tmp_path / name).write_text(text)
        after = module_digests("my_job:job")
    finally:
        del sys.modules["my_job"], sys.modules["my_data"]
    assert {module for module in before if before[module] != after[module]} == changed
    assert not any(module.startswith(("torch", "numpy", "autostage")) for module in before)


def described(settings=None, **fields):
    training = small_runs.plain()
    vars(training).update(fields)
    return IdentifiedJob(harness.job("small_runs:plain", training=settings), training)


def rows(label=1, text="a", scale=1.0):
    return [{"x": np.arange(4.0) * scale + i, "time": 1e12, "y": [label, i], "text": text} for i in range(9)]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (rows(scale=1 + 1e-7), None),
        (rows(scale=1.01), "samples of"),
        (rows(label=2), "samples of"),
        (rows(text="b"), "samples of"),
        (rows()[::-1], "samples of"),
        (rows()[:8], "length of Training.dataset was 9 and is 8"),
    ],
)
@pytest.mark.quick_cases(2)
def test_other_data_shows_but_rounding_does_not(other, words):
    found = described(dataset=other).differences_from(described(dataset=rows()).identity)
    assert [words in difference for difference in found] == ([True] if words else [])


class Stream:
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return iter(self.read())


class Augmented:
    """No seed reaches its noise."""

    def __init__(self, order, scale, labelled):
        self.order, self.scale, self.labelled = order, scale, labelled

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        row = self.order[index]
        noise = np.random.default_rng(time.time_ns()).normal(size=20) * self.scale
        return np.random.default_rng(row).normal(size=20) + noise, row % 5 if self.labelled else 0


def reordered():
    return sorted(range(100), key=lambda _: os.urandom(4))


def by_pid():
    random.seed(os.getpid())
    random.shuffle(order := list(range(100)))
    return order


def timed_and_noisy():
    began = time.time()
    noise = random.Random(time.time_ns())
    for row in random.Random(0).sample(range(100), 100):
        yield row, noise.random(), time.time() - began


class SeededByDefault:
    """Its first epoch is in order, so no sample shows the seed."""

    def __init__(self, seed=None):
        self.rows, self.began = list(range(100)), time.time()
        self.seed = time.time_ns() if seed is None else seed

    def __iter__(self):
        yield from self.rows
        random.Random(self.seed).shuffle(self.rows)


class LogsItsSeed:
    def __init__(self):
        self.config = SimpleNamespace(seed=0)

    def __iter__(self):
        print(time.time(), self.config.seed)
        return iter(random.Random(self.config.seed).sample(range(100), 100))


class Reseeded:
    def __init__(self):
        self.rows, self.generator = list(range(100)), random.Random(0)

    def __iter__(self):
        yield from self.rows
        self.generator.seed(time.time())
        self.generator.shuffle(self.rows)


@pytest.mark.parametrize(
    ("make", "is_refused"),
    [
        pytest.param(lambda: Stream(reordered), True, id="reordered at each reading"),
        pytest.param(lambda: Stream(by_pid), True, id="by a pid that happens to be the same"),
        pytest.param(lambda: Reshuffled(fixed_epochs=1), True, id="from the second epoch on"),
        pytest.param(lambda: Augmented(reordered(), 0.1, False), True, id="reordered under noise"),
        pytest.param(lambda: Augmented(reordered(), 10, True), True, id="reordered, as labels show"),
        pytest.param(lambda: Augmented(range(100), 10, False), True, id="nothing shows the order"),
        pytest.param(lambda: Augmented(range(100), 0.1, False), False, id="slight noise"),
        pytest.param(lambda: Augmented(range(100), 10, True), False, id="labels show the order"),
        pytest.param(lambda: Stream(timed_and_noisy), False, id="the clock has no part in the order"),
        pytest.param(SeededByDefault, True, id="the clock as the default seed"),
        pytest.param(lambda: SeededByDefault(7), False, id="a seed in place of that default"),
        pytest.param(LogsItsSeed, False, id="a fixed seed that is logged with the time"),
        pytest.param(Reseeded, True, id="reseeded after the first epoch"),
    ],
)
def test_an_order_that_cannot_be_repeated_shows_but_noise_does_not(make, is_refused):
    found = described(dataset=make()).differences_from(described(dataset=make()).identity)
    assert ["order" in difference for difference in found] == [True] * is_refused


def test_noisy_data_goes_on_from_a_record_without_marks():
    stored = described(dataset=Augmented(range(100), 0.1, True)).identity
    stored.data["dataset"].marks.clear()
    assert described(dataset=Augmented(range(100), 0.1, True)).differences_from(stored) == []


def test_a_stream_in_a_new_order_resumes_only_on_request(tmp_path):
    def job(steps):
        return harness.job("unrepeatable_data:job", {"kind": "streamed"}, training={"steps": steps})

    harness.train(job(2), tmp_path)
    with pytest.raises(UserError, match=r"order.*fixed seed.*Resume"):
        harness.train(job(3), tmp_path)
    harness.train(job(3).model_copy(update={"on_change": "Resume"}), tmp_path)
    assert len(harness.read_metrics(tmp_path)) == 3


def test_only_settings_that_change_the_result_count():
    stored = described().identity
    harmless = {
        "steps": 9,
        "compile": False,
        "checkpointEverySteps": 2,
        "evalEverySteps": 2,
        "loaderWorkers": 1,
    }
    assert described(harmless).differences_from(stored) == []
    assert described({"seed": 1, "maxGradNorm": 1.0}).differences_from(stored) == [
        "training.maxGradNorm was unset and is 1.0",
        "training.seed was 0 and is 1",
    ]


def test_evaluation_counts_where_the_scheduler_follows_it():
    follows = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau, "eval_dataset": rows()}
    found = described({"evalEverySteps": 2}, **follows).differences_from(described(**follows).identity)
    assert found == ["training.evalEverySteps was unset and is 2"]


def test_looking_at_the_optimizer_leaves_no_trace():
    given = []
    job = described(optimizer=lambda named: given.append(named) or torch.optim.Adam(named, 0.25))
    assert (job.identity.optimizer["lr"], given) == ("0.25", [])


def test_a_rate_and_weights_from_outside_the_code_count(tmp_path):
    save_file({"weight": torch.zeros(3)}, tmp_path / "start.safetensors")
    stored = described(weights=tmp_path).identity
    save_file({"weight": torch.ones(3)}, tmp_path / "start.safetensors")
    assert described(weights=tmp_path, optimizer=small_runs.plain(rate=0.5).optimizer).differences_from(
        stored
    ) == [
        "the optimizer's lr was 0.05 and is 0.5",
        "Training.weights has changed",
    ]
