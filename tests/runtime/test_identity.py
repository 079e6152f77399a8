"""What makes a job another run, and what does not."""

import importlib
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from autostage.runtime.identity.code import module_digests
from autostage.runtime.identity.job import Job
from tests.runtime import harness, small_runs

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
    return Job(harness.job("small_runs:plain", training=settings), training)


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


def test_samples_that_are_new_each_time_are_not_compared():
    class Live:
        def __iter__(self):
            return iter(np.random.default_rng().random((40, 3)))

    assert described(dataset=Live()).differences_from(described(dataset=Live()).identity) == []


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
