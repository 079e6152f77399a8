"""Tutorials' scripts keep their libraries' steps, rates and evaluations, though no batch is short."""

import json

import lightning as L
import pytest
import torch

from autostage.api.errors import UserError
from autostage.runtime.optim.factory import call_factories
from tests.runtime import harness
from tests.runtime.adapters import in_process
from tests.runtime.jobs import stock_scripts as scripts

pytestmark = pytest.mark.filterwarnings("ignore")


def job(function, params=None, training=None, **pins):
    settings = {"steps": None, "epochs": 3, **(training or {})}
    return in_process.job(f"stock_scripts:{function}", params, settings, **pins)


def learning_rates(assignment):
    training, spec = in_process.load(assignment)
    optimizer, scheduler = call_factories(training, dict(training.model().named_parameters()))
    rates = []
    for _ in range(spec.training.steps):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return rates


@pytest.mark.parametrize("changes", [{}, {"dataloader_drop_last": True}], ids=str)
def test_a_trainers_epochs_have_its_steps_and_its_warm_up(changes, folder, tmp_path):
    trainer = scripts.text_classifier(folder, logging_steps=1, use_cpu=True, **changes)
    trainer.args.output_dir = str(tmp_path)
    trainer.train()
    theirs = [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]
    params = {"script": "text_classifier", "folder": folder, "changes": changes}
    assert learning_rates(job("trainer_job", params)) == pytest.approx(theirs)


@pytest.mark.parametrize("drop_last", [False, True])
def test_lightnings_epochs_have_its_steps_and_its_decay(drop_last):
    theirs = []

    class Recording(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            theirs.append(trainer.optimizers[0].param_groups[0]["lr"])

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", callbacks=Recording(), **quiet)
    trainer.fit(scripts.DigitReader(), scripts.Digits(drop_last))
    assert learning_rates(job("digits_job", {"drop_last": drop_last})) == pytest.approx(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["digits_job", "loaders_job"])
def test_lightnings_tutorial_validates_after_each_epoch(function, tmp_path):
    harness.train(job(function, replicas=2), tmp_path)
    evaluated = [line for line in harness.read_metrics(tmp_path) if "eval_val_acc" in line]
    assert [(line["step"], line["epoch"]) for line in evaluated] == [(4, 1), (8, 2), (12, 3)]
    assert (tmp_path / "model-best").exists() == (function == "digits_job")


@pytest.mark.slow
def test_trls_defaults_give_an_adapter(folder, tmp_path):
    params = {"script": "lora_tuner", "folder": folder}
    harness.train(job("trainer_job", params, {"precision": "bf16"}, stages=2, microbatches=2), tmp_path)
    assert [line["epoch"] for line in harness.read_metrics(tmp_path)] == [0.5, 1, 1.5, 2, 2.5, 3]
    assert (tmp_path / "model" / "adapter_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{"stages": 2, "microbatches": 2}, {"replicas": 2}], ids=str)
def test_a_kill_changes_neither_a_trainers_result_nor_what_its_callback_sees(pins, folder, tmp_path):
    def watched(name, kill_at=None):
        return job(
            "watched_job", {"folder": folder, "path": str(tmp_path / name), "kill_at": kill_at}, **pins
        )

    def seen(name):
        return {tuple(json.loads(line)) for line in (tmp_path / name).read_text().splitlines()}

    plan = harness.plan_of(watched("whole"))
    whole = harness.train(watched("whole"), tmp_path / "one", plan)
    with pytest.raises(UserError, match="SIGKILL"):
        harness.train(watched("killed", 10), tmp_path / "other", plan)
    said = []
    resumed = harness.train(watched("killed", 10), tmp_path / "other", plan, said.append)
    assert any("Resuming after step" in text for text in said if isinstance(text, str))
    assert resumed.losses == whole.losses
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert seen("killed") == seen("whole")
    evaluated = [line for line in harness.read_metrics(tmp_path / "other") if "eval_accuracy" in line]
    assert [line["step"] for line in evaluated] == [4, 8, 12]
    assert (tmp_path / "other" / "model-best" / "tokenizer.json").exists()
