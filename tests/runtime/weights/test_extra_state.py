"""All of a model's `state_dict` is read from `Training.weights`, resumed and saved."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from autostage.runtime.user_code import plain_values
from autostage.runtime.weights.loading import read_state_dict
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import small_runs


def assert_saves_what_plain_pytorch_does(entrypoint, params, model, output, plans):
    """`model` is the one that the job starts with."""
    for steps, pins in enumerate(plans, 1):
        assignment = job(entrypoint, params, training={"steps": 2 * steps}, **pins)
        actual = harness.train(assignment, output)
    training = replace(harness.training_of(assignment), model=model, weights=None)
    expected, saved = harness.plain(assignment, training=training), read_state_dict(output / "model")
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4)
    assert saved.keys() == expected.weights.keys()
    for key, value in expected.weights.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(saved[key], value)
        else:
            assert saved[key] == value
    expected.model.load_state_dict(saved, strict=True)


@pytest.mark.parametrize(
    "plans",
    [
        [{"stages": 2}, {}],
        pytest.param([{"replicas": 2, "sharded": True}, {"stages": 2}], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_extra_state(plans, tmp_path):
    start = small_runs.with_extra_state()
    start[0].offset, start[3].gain = small_runs.Offset(0.25), 2.0
    state = start.state_dict()
    others = {"0._extra_state": plain_values.to_json(state.pop("0._extra_state"))}
    (tmp_path / "extra_state.json").write_text(json.dumps({"version": 1, "entries": others}))
    save_file(state, tmp_path / "model.safetensors")
    params = {"weights": str(tmp_path)}
    assert_saves_what_plain_pytorch_does(
        "small_runs:extra_state", params, lambda: start, tmp_path / "out", plans
    )


def test_state_dict_hooks(tmp_path):
    start = small_runs.with_hooks()
    save_file(start.state_dict(), tmp_path / "model.safetensors")
    params, plans = {"weights": str(tmp_path)}, [{"stages": 2}]
    assert_saves_what_plain_pytorch_does("small_runs:hooks", params, lambda: start, tmp_path / "out", plans)


def test_sparse_buffers_and_those_that_a_pass_makes(tmp_path):
    assert_saves_what_plain_pytorch_does("small_runs:growing", {}, small_runs.Growing, tmp_path, [{}, {}])
