"""A recipe is exported while it runs, killed, and resumed under another plan."""

from dataclasses import replace

import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from autostage.api.documents.reports import Progress
from autostage.api.errors import UserError
from autostage.cli.main import app
from autostage.runtime.export.request import ExportRequest, export
from tests.runtime import harness
from tests.runtime.checkpoint.test_model_folders import assert_same_folders, contents
from tests.runtime.huggingface import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
LORA = {"r": 2, "use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [1, 2]}


def mount(folder, version, rows):
    """Writes the data as a ConfigMap's volume does: a new file behind the same link."""
    (folder / version).mkdir(parents=True)
    (link := folder / "train.jsonl").unlink(missing_ok=True)
    link.symlink_to(tiny.write(folder / version / link.name, rows))
    return str(link)


def plain_tuning(assignment):
    training, base = harness.training_of(assignment), assignment.spec.params["model"]
    plain = replace(
        training,
        model=lambda: get_peft_model(
            AutoModelForCausalLM.from_pretrained(base), LoraConfig(task_type="CAUSAL_LM", **LORA)
        ),
        weights=None,
        loss=lambda network, batch: training.loss(network, batch)["loss"],
    )
    return harness.plain(assignment, training=plain)


def assert_is_adapter_of(folder, expected):
    loaded = AutoPeftModelForCausalLM.from_pretrained(folder)
    assert harness.update_error(harness.Result([], loaded.state_dict()), expected) < harness.TOLERANCE


def test_lora_is_exported_while_it_runs_and_resumes_after_a_kill(model, tmp_path):
    rows, output, said = tiny.rows("messages", 21), tmp_path / "out", []
    params = {"model": model, "data": mount(tmp_path / "code", "..1", rows), "lora": LORA}
    params |= {"optimizer": "sgd", "lr": 0.003, "schedule": "inverse_sqrt", "warmup_steps": 2}

    def job(steps, **pins):
        settings = {"steps": steps, "checkpointEverySteps": 2, "keepCheckpoints": 1}
        return tiny.job("sft", params, training=settings, **pins)

    def export_and_kill(event):
        if isinstance(event, Progress) and any(output.glob("checkpoints/*/checkpoint.json")):
            words = ["export", str(output), str(tmp_path / "early")]
            said.append(CliRunner().invoke(app, words, catch_exceptions=False))
            raise KeyboardInterrupt  # The launcher answers with SIGKILL, wherever the ranks are.

    with pytest.raises(KeyboardInterrupt):
        harness.train(job(10**6, stages=2), output, observe=export_and_kill)
    step = int(said[0].stdout.split()[4])
    assert not said[0].stderr
    assert_is_adapter_of(tmp_path / "early", plain_tuning(job(step)))

    mount(tmp_path / "code", "..2", rows)
    saved = max(int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/step-*"))
    resumed = job(saved + 3, replicas=2, sharded=True)
    losses, expected = harness.train(resumed, output, observe=said.append).losses, plain_tuning(resumed)
    assert any(str(line).startswith(f"Resuming after step {saved},") for line in said)
    assert losses == pytest.approx(expected.losses, rel=harness.TOLERANCE)
    assert_is_adapter_of(output / "model", expected)
    assert not export(ExportRequest(output), tmp_path / "late").remarks
    assert_same_folders(tmp_path / "late", output / "model")
    assert contents(tmp_path / "early")["generation_config.json"]["eos_token_id"] == [0, 2]

    mount(tmp_path / "code", "..3", [*rows[:-1], rows[0]])
    with pytest.raises(UserError, match=r"the samples of Training\.dataset have changed"):
        harness.train(job(saved + 4, replicas=2, sharded=True), output)
