"""Frozen weights stay out of checkpoints, and any checkpoint is exported as the run would have saved it."""

import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from autostage.api.errors import UserError
from autostage.cli.main import app
from autostage.runtime.checkpoint.formats.opening import read_checkpoint
from autostage.runtime.export.choosing import opened
from autostage.runtime.export.request import ExportRequest, export
from autostage.runtime.output.folder import FolderOwner, OutputFolder
from autostage.runtime.tensor_io import checksum
from autostage.runtime.tensor_io.replicated import as_bytes
from autostage.runtime.verification import check
from autostage.runtime.weights.loading import read_state_dict
from tests.runtime import harness
from tests.runtime.checkpoint.test_model_folders import assert_computes_as, assert_same_folders, pretrained
from tests.runtime.checkpoint.test_stored_formats import STORED, stored_job
from tests.runtime.harness import job
from tests.runtime.jobs.saved_models import Layers, save_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def exported(source, destination, **options):
    export(ExportRequest(Path(source), **options), destination)
    return destination


def saved_names(output, step):
    state = read_checkpoint(output / "checkpoints" / f"step-{step:08d}")
    return {key.removeprefix("model/") for key in state if key.startswith("model/")}


def start_file(folder):
    state = {key: value for key, value in Layers().state_dict().items() if not key.startswith("random")}
    save_file(state, folder / "start.safetensors")
    return str(folder / "start.safetensors")


def plain_tuning(assignment):
    """The plain loop's model, which is loaded by `from_pretrained` and seeded as the job's is."""
    training = harness.training_of(assignment)
    if not training.weights:
        return harness.plain(assignment)

    def model():
        built = training.model()
        stored = pretrained(training.weights).state_dict()
        for key, tensor in built.state_dict().items():
            plain = (
                key.removeprefix("base_model.model.").removeprefix("reference.").replace(".base_layer", "")
            )
            tensor.copy_(stored.get(plain, stored.get(plain.removeprefix("model."), tensor)))
        return built

    return harness.plain(assignment, training=replace(training, model=model, weights=None))


@pytest.mark.parametrize(
    ("params", "plans"),
    [
        ({}, [{"stages": 2}, {}]),
        ({"by_weights": False}, [{"replicas": 2, "sharded": True}, {"tensor": 2}]),
        ({"by_weights": False, "prompt": True}, [{"replicas": 2}, {}]),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_an_adapter_is_trained_resumed_and_exported(params, plans, tmp_path):
    base, output = save_base(tmp_path / "base"), tmp_path / "out"
    for steps, pins in enumerate(plans, 1):
        assignment = job(
            "saved_models:tuned", {"base": base, "lora": {}, **params}, training={"steps": steps}, **pins
        )
        losses = harness.train(assignment, output).losses
    expected = plain_tuning(assignment)
    assert losses == pytest.approx(expected.losses, rel=1e-4)
    assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(output / "model"), expected.model)
    assert saved_names(output, 2) & expected.initial.keys() == {
        name for name, weight in expected.model.named_parameters() if weight.requires_grad
    }
    assert OutputFolder(str(output), FolderOwner(run_id="", attempt=0)).holds_model()
    if params.get("prompt"):
        with pytest.raises(UserError, match="add --job"):
            exported(output, tmp_path / "new")
        assert_same_folders(exported(output, tmp_path / "new", job=assignment), output / "model")
    else:
        shutil.rmtree(base)
        assert_same_folders(exported(output, tmp_path / "new"), output / "model")
        assert (tmp_path / "new" / "tokenizer.json").is_file()


@pytest.mark.slow
def test_a_reference_is_split_like_any_weights_and_never_saved(tmp_path):
    base, output = save_base(tmp_path / "base", "Mixtral", torch.bfloat16), tmp_path / "out"
    params = {"base": base, "reference": True, "stored_dtypes": True}
    for steps, pins in enumerate([{"stages": 2}, {"replicas": 2, "sharded": True}], 1):
        assignment = job("saved_models:tuned", params, training={"steps": steps}, **pins)
        losses = harness.train(assignment, output).losses
    expected = plain_tuning(assignment)
    assert losses == pytest.approx(expected.losses, rel=1e-4)
    assert not any(name.startswith("reference.") for name in saved_names(output, 2) & expected.initial.keys())
    loaded = AutoModelForCausalLM.from_pretrained(output / "model")
    torch.testing.assert_close(loaded.state_dict(), expected.model.model.bfloat16().state_dict())
    assert read_state_dict(output / "model").keys() == loaded.state_dict().keys()
    assert loaded.generation_config.temperature == 0.6
    assert_same_folders(exported(output, tmp_path / "new"), output / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "params", [{"lora": {"use_dora": True, "modules_to_save": ["norm"]}}, {"reference": True}]
)
def test_such_jobs_are_verified(params, tmp_path):
    verified = check.verified_job(job("saved_models:tuned", {"base": save_base(tmp_path), **params}), steps=2)
    assert check.verify(verified, harness.plan_of(verified), lambda _: None).matches


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its best step is before a hook changes a frozen weight, and it is resumed after that."""
    folder = tmp_path_factory.mktemp("frozen")
    params = {"weights": start_file(folder), "hooked": True, "calls": str(folder / "calls")}
    settings = {"checkpointEverySteps": 1, "keepCheckpoints": 9, "evalEverySteps": 2, "emaDecay": 0.5}
    for steps in (3, 4):
        training = {"steps": steps, "keepBest": {"metric": "eval_loss", "mode": "min"}, **settings}
        assignment = job("saved_models:partly_frozen", params, training=training)
        harness.train(assignment, folder / "out")
    return assignment, folder / "out"


def test_only_frozen_weights_that_equal_their_files_are_left_out(run):
    assignment, output = run
    names, first = set(Layers().state_dict()), {"first.weight", "first.bias", "drifting.bias"}
    assert names - saved_names(output, 2) == {*first, "drifting.weight"}
    assert names - saved_names(output, 4) == first
    start, saved = load_file(assignment.spec.params["weights"]), read_state_dict(output / "model")
    torch.testing.assert_close(saved["drifting.weight"], 9 * start["drifting.weight"])
    assert read_state_dict(output / "model-best")["drifting.weight"].equal(start["drifting.weight"])
    assert saved["first.weight"].equal(start["first.weight"])


def test_an_export_is_the_model_of_its_step(run, tmp_path):
    assignment, output = run
    calls = Path(assignment.spec.params["calls"])
    before = calls.read_text()
    for name, options in {"model": {}, "model-best": {"best": True}, "model-ema": {"average": True}}.items():
        assert_same_folders(exported(output, tmp_path / name, job=assignment, **options), output / name)
    assert calls.read_text() == before + 3 * "call\n"

    (tmp_path / "empty").mkdir()
    result = CliRunner().invoke(app, ["export", str(output), str(tmp_path / "empty"), "--step", "2"])
    assert "model of step 2" in result.stdout and calls.read_text() == before + 3 * "call\n"
    assignment = assignment.model_copy(deep=True)
    assignment.spec.training.steps = 2
    torch.testing.assert_close(read_state_dict(tmp_path / "empty"), dict(harness.plain(assignment).weights))


@pytest.mark.parametrize(
    ("source", "destination", "options", "words"),
    [
        ("", "metrics.jsonl", {}, "nothing is overwritten"),
        ("", "model/inside", {}, "belongs to the run"),
        ("", "new", {"step": 7}, "no checkpoint of step 7; it has 1, 2, 3, 4"),
        ("model", "new", {}, "has no checkpoint"),
        ("checkpoints/step-00000001", "new", {"best": True}, "is one checkpoint"),
        ("", "new", {"job": stored_job()}, "builds another model"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(source, destination, options, words, run):
    before = sorted(run[1].rglob("*"))
    with pytest.raises(UserError, match=words):
        exported(run[1] / source, run[1] / destination, **options)
    assert sorted(run[1].rglob("*")) == before


def test_a_checkpoint_is_read_after_the_run_has_removed_it_and_refused_if_damaged(run, tmp_path):
    source = run[1] / "checkpoints" / "step-00000004"
    with opened(ExportRequest(shutil.copytree(source, tmp_path / "step"))) as (path, _, reader):
        shutil.rmtree(path)
        assert reader.read_whole("model/last.bias").equal(read_checkpoint(source)["model/last.bias"])
    file = shutil.copytree(source, path) / "rank-00000.tensors"
    bias = read_checkpoint(source)["model/last.bias"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(bias, bytes(len(bias))))
    with pytest.raises(UserError, match="does not match its checksum"):
        exported(path, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.quick_cases(1)
def test_frozen_weights_that_have_changed_or_moved_are_noticed(device, tmp_path):
    weights, output = Path(start_file(tmp_path)), tmp_path / "out"
    harness.train(
        job("saved_models:partly_frozen", {"weights": str(weights)}, device=device, replicas=2), output
    )
    state, moved = load_file(weights), weights.rename(tmp_path / "moved.safetensors")
    with pytest.raises(UserError, match=r"leaves out frozen weights.*add --job"):
        exported(output, tmp_path / "new")
    elsewhere = job("saved_models:partly_frozen", {"weights": str(moved)})
    assert_same_folders(exported(output, tmp_path / "new", job=elsewhere), output / "model")

    last = state["first.weight"].clone()
    last[-1, -1] += 1e-6
    save_file({**state, "first.weight": last}, weights)
    again = job("saved_models:partly_frozen", {"weights": str(weights)}, training={"steps": 4})
    with pytest.raises(UserError, match=r"gives other values for first\.weight;"):
        harness.train(again.model_copy(update={"on_change": "Resume"}), output)
    with pytest.raises(UserError, match="no longer what the run read"):
        exported(output, tmp_path / "other")


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_an_earlier_format_is_exported(folder, tmp_path):
    harness.start(stored_job().spec)
    for name, options in {"alone": {}, "with the job": {"job": stored_job()}}.items():
        assert_same_folders(exported(folder / "run", tmp_path / name, **options), folder / "run" / "model")


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_computes_the_hosts_checksum(dtype):
    for shape in ((), (700,), (5, 30, 7)):
        values, offsets = (100 * torch.randn(shape)).to(dtype), [3] * len(shape)
        assert checksum._on_device(as_bytes(values), list(shape), offsets) == checksum.checksum(
            values, offsets
        )
