"""The benchmark of transformers' architectures counts what is exact, and notices what is not."""

import json

import pytest
from safetensors.torch import load_file, save_file

from autostage.runtime import local
from autostage.runtime.tensor_io.safetensors_header import read_metadata
from benchmarks.architectures import trial
from benchmarks.architectures.__main__ import main
from tests.runtime import harness


@pytest.fixture(autouse=True)
def shared_server(monkeypatch):
    monkeypatch.setattr(trial, "start", lambda: harness.start(trial.spec_of({}, {})))


def test_an_architecture_is_split_and_its_outcome_kept(tmp_path, capsys, monkeypatch):
    arguments = ["--only", "causal/opt", "--results", str(tmp_path)]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert "1 of 1 architectures can be shrunk: 1 exact.\n1 of them (100%) trained on two stages." in printed
    (file,) = tmp_path.rglob("opt.json")
    assert json.loads(file.read_text())["outcome"]["error"] < 1e-4
    monkeypatch.delattr(trial, "attempt")
    assert main(arguments) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.slow
def test_a_wrong_weight_is_an_exception(capsys, monkeypatch):
    train = local.train

    def spoiling(assignment, plan, output, observe):
        train(assignment, plan, output, observe)
        file = next((output / "model").glob("*.safetensors"))
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        next(iter(weights.values())).view(-1)[0] += 1e-3
        save_file(weights, file, read_metadata(file))

    monkeypatch.setattr(local, "train", spoiling)
    assert main(["--only", "image/vit"]) == 1
    assert "Exceptions:\n  image/vit: wrong" in capsys.readouterr().out
