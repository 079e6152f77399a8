"""`Training.from_trainer`, against the trainers of transformers and TRL themselves."""

import dataclasses
from functools import cache

import pytest
import torch
import transformers
import trl
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.neftune import activate_neftune

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest, TrainingSettings
from autostage.runtime import Training
from autostage.runtime.adapters.hf import arguments
from autostage.runtime.model.deferred_init import build
from autostage.runtime.settings import resolve_settings
from autostage.runtime.tracer.callback_guard import CallbackGuard
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.adapters import in_process
from tests.runtime.jobs import trainer_scripts as scripts

PLANS = {"one device": {}, "two replicas": {"replicas": 2}, "two stages": {"stages": 2, "microbatches": 2}}


def job(script, folder, training=None, changes=None, **pins):
    params = {"script": script, "folder": folder, "changes": changes}
    return in_process.job("trainer_scripts:job", params, training, **pins)


@cache
def their_logs(script, folder):
    """Returns the trainer's logs of its steps, and of its evaluations."""
    trainer = getattr(scripts, script)(folder)
    trainer.train()
    history = trainer.state.log_history
    return [log for log in history if "loss" in log], [log for log in history if "eval_loss" in log]


def assert_same(ours, theirs, name="loss"):
    torch.testing.assert_close(ours, [log[name] for log in theirs], rtol=1e-4, atol=1e-6)


def settings_of(trainer, **manifest):
    given = TrainingSettings.model_validate({"steps": 10, "globalBatchSize": 8, **manifest})
    return resolve_settings(Training.from_trainer(trainer), given)


@pytest.mark.parametrize(
    "script",
    [
        *("accumulating", "own_optimizer", "loss_function", "distilling", "sft", "dpo", "resized"),
        *("initialised", "annealing", "classifier", "translator", "sft_packed_lora", "dpo_lora", "reward"),
    ],
)
@pytest.mark.quick_cases(6)
def test_a_plain_loop_over_the_training_has_the_trainers_losses(script, folder):
    training, spec = in_process.load(job(script, folder))
    assert_same(in_process.losses(training, spec.training), their_logs(script, folder)[0])


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("script", ["with_metrics", "sft", "dpo"])
def test_ranks_log_what_the_trainer_does(script, plan, folder, tmp_path):
    harness.train(job(script, folder, **PLANS[plan]), tmp_path)
    (steps, evaluations), ours = their_logs(script, folder), harness.read_metrics(tmp_path)
    for name in steps[0].keys() - {"num_tokens", "tokens_per_second"}:
        assert_same([log[name] for log in ours], steps, name)
    for name in ("eval_loss", "eval_accuracy") if evaluations else ():
        assert_same([log[name] for log in ours if name in log], evaluations, name)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").pad_token == "pad"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["sft_packed_lora", "dpo_lora", "distilling"])
def test_adapters_and_teachers_train_in_stages(script, folder, tmp_path):
    losses = harness.train(job(script, folder, **PLANS["two stages"]), tmp_path).losses
    assert_same(losses, their_logs(script, folder)[0])


@pytest.mark.slow
@pytest.mark.gpu
def test_a_script_trains_and_evaluates_on_gpus_in_bf16(folder, tmp_path):
    changes = {"bf16": True, "use_cpu": False}
    assignment = job("with_metrics", folder, {"precision": "bf16"}, changes, device="gpu", stages=2)
    theirs = [log["loss"] for log in their_logs("with_metrics", folder)[0]]
    torch.testing.assert_close(harness.train(assignment, tmp_path).losses, theirs, rtol=3e-2, atol=0)


@pytest.mark.slow
def test_a_batch_for_each_device_trains_sharded(folder, tmp_path):
    assignment = job("sft", folder, None, {"per_device_train_batch_size": 4}, replicas=2, sharded=True)
    assert_same(harness.train(assignment, tmp_path).losses, their_logs("sft", folder)[0])


@pytest.mark.slow
def test_a_loss_that_reads_the_step_is_not_traced(folder):
    assert "state.global_step" in trace(*in_process.load(job("annealing", folder))).whole_reason


def test_a_script_for_gpus_loads_without_one_and_writes_nothing(folder, tmp_path):
    changes = {"use_cpu": False, "bf16": True, "tf32": True, "fsdp": True, "deepspeed": "zero.json"}
    scripts.save_model(tmp_path)
    in_process.load(job("language_model", str(tmp_path), {"precision": "bf16"}, changes))
    assert not (tmp_path / "never-written").exists()


def test_the_scripts_settings_become_the_jobs(folder):
    changes = {"eval_strategy": "steps", "eval_steps": 0.2, "save_strategy": "steps", "save_steps": 0.4}
    changes |= {"load_best_model_at_end": True, "save_total_limit": 2, "report_to": "tensorboard"}
    stopping = {"callbacks": [EarlyStoppingCallback(3)]}
    found = settings_of(scripts.language_model(folder, trainer=stopping, **changes))
    assert (found.seed, found.shuffle, found.max_grad_norm, found.log_to) == (42, False, 1, ["tensorboard"])
    assert (found.eval_every_steps, found.checkpoint_every_steps, found.keep_checkpoints) == (2, 4, 2)
    assert found.keep_best == KeepBest(metric="eval_loss", mode="min", patience=3)


def test_the_manifest_overrides_the_trainers_defaults(folder):
    found = settings_of(scripts.language_model(folder), seed=7, maxGradNorm=0.5, precision="bf16")
    assert (found.seed, found.max_grad_norm) == (7, 0.5)


@pytest.mark.parametrize(
    ("changes", "manifest", "words"),
    [
        ({"per_device_train_batch_size": 4}, {}, "batch size of 4 .*globalBatchSize: 8"),
        ({"gradient_accumulation_steps": 2}, {}, "batch size of 16 .*globalBatchSize: 8"),
        ({}, {"microBatchSize": 2}, "microBatchSize: 2"),
        ({}, {"steps": 11}, "max_steps=10.*training.steps: 11"),
        ({"max_steps": -1, "num_train_epochs": 2}, {}, "set training.epochs to 2"),
        ({"max_steps": -1, "num_train_epochs": 3}, {}, "set training.epochs to 3"),
        ({"bf16": True}, {}, "bf16=True.*training.precision: fp32"),
        ({"seed": 1}, {"seed": 2}, "seed=1.*training.seed: 2"),
        ({"max_grad_norm": 0}, {"maxGradNorm": 2.0}, "max_grad_norm=0.*training.maxGradNorm"),
        ({"eval_on_start": True}, {}, "eval_on_start=True is not supported"),
        ({"resume_from_checkpoint": "old"}, {}, "resume_from_checkpoint"),
        ({"optim": "schedule_free_adamw"}, {}, "optim='schedule_free_adamw'"),
    ],
)
def test_a_setting_that_cannot_hold_is_named(changes, manifest, words, folder):
    with pytest.raises(UserError, match=words):
        settings_of(scripts.language_model(folder, **changes), **manifest)


@pytest.mark.parametrize(
    ("script", "training", "words"),
    [
        ("accumulating", {"microBatchSize": 4}, "remove microBatchSize"),
        ("annealing", {}, "microBatchSize to 4"),
    ],
)
def test_accumulation_must_weight_the_samples_as_the_trainer_does(script, training, words, folder):
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2} if not training else None
    training, spec = in_process.load(job(script, folder, training, halves))
    with pytest.raises(UserError, match=words):
        in_process.losses(training, spec.training)


def test_a_loss_that_ignores_the_count_of_labels_is_summed_as_the_trainer_does(folder):
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    training, spec = in_process.load(job("annealing", folder, {"microBatchSize": 4}, halves))
    (trainer := scripts.annealing(folder, **halves)).train()
    assert_same(in_process.losses(training, spec.training), trainer.state.log_history[:-1])


@pytest.mark.parametrize(
    "kind", [transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.RewardConfig]
)
def test_every_field_of_this_release_is_in_one_table(kind):
    tables = arguments.HONOURED, arguments.REPLACED, arguments.INERT, arguments.REFUSED
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    assert [name for name in names if sum(name in table for table in tables) != 1] == []


def test_a_later_releases_field_must_have_its_default(tmp_path):
    later = dataclasses.make_dataclass("Later", [("novelty", int, 0)], bases=(TrainingArguments,))
    later.__module__ = TrainingArguments.__module__
    arguments.check_fields(later(tmp_path))
    with pytest.raises(UserError, match="novelty=1"):
        arguments.check_fields(later(tmp_path, novelty=1))


def test_the_model_trains_in_the_modes_that_its_train_method_sets(folder):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.AutoModelForCausalLM.from_pretrained(folder)

        def train(self, mode=True):
            super().train(mode)
            self.encoder.eval()

        def forward(self, input_ids, attention_mask, labels):
            return self.encoder(input_ids, attention_mask, labels=labels)

    model = build(Training.from_trainer(scripts.language_model(folder, model=Wrapper())).model, 0)
    assert model.training and not any(part.training for part in model.encoder.modules())


def test_neftune_adds_the_noise_of_transformers_own_hook(folder):
    def embedded(model):
        torch.manual_seed(0)
        return model.get_input_embeddings()(torch.arange(3, 13).reshape(2, 5))

    trainer = scripts.language_model(folder, neftune_noise_alpha=5)
    ours = Training.from_trainer(trainer).model()
    ours.load_state_dict(trainer.model.state_dict())
    activate_neftune(trainer.model, 5)
    for mode in (True, False):
        torch.testing.assert_close(embedded(ours.train(mode)), embedded(trainer.model.train(mode)))


class OwnStep(Trainer):
    def training_step(self, *args):
        return super().training_step(*args)


class Freezing(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        pass


class Sampling(TrainerCallback):
    def on_evaluate(self, args, state, control, model=None, **_):
        model.generate()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": OwnStep}, "OwnStep.training_step"),
        ({"trainer": {"callbacks": [Freezing()]}}, "Freezing.on_step_end"),
        ({"trainer": {"callbacks": [Sampling()]}}, "`model` in Sampling.on_evaluate"),
    ],
)
def test_a_hook_that_would_not_run_is_named(options, words, folder):
    with pytest.raises(UserError, match=words):
        Training.from_trainer(scripts.language_model(folder, **options))


@pytest.mark.slow
@pytest.mark.parametrize(("restores", "kill_at"), [(True, 6), (True, None), (False, None)])
def test_a_callbacks_state_carries_over_a_resume_if_the_trainers_would(restores, kill_at, folder, tmp_path):
    def counted(path, **changes):
        return scripts.counted(folder, str(tmp_path / path), restores, **changes)

    counted("theirs", output_dir=str(tmp_path / "saved"), max_steps=4, save_strategy="steps").train()
    counted("theirs", output_dir=str(tmp_path / "saved")).train(resume_from_checkpoint=True)

    def train(steps, kill_at=None):
        changes = {"path": str(tmp_path / "ours"), "restores": restores, "kill_at": kill_at, "max_steps": -1}
        settings = {"steps": steps, "checkpointEverySteps": 4}
        harness.train(job("counted", folder, settings, changes, replicas=2), tmp_path / "run")

    if kill_at:
        with pytest.raises(UserError, match="SIGKILL"):
            train(10, kill_at)
    else:
        train(4)
    train(10, kill_at)
    ours, theirs = (set((tmp_path / name).read_text().splitlines()) for name in ("ours", "theirs"))
    assert ours == theirs and ("10: 30" in ours) == restores


WEIGHTS = {"loss": 1.0}


class Annealing(TrainerCallback):
    def on_log(self, args, state, control, **_):
        WEIGHTS["loss"] /= 2


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss * WEIGHTS["loss"]


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (Weighted, {}),
        (Trainer, {"compute_loss_func": lambda out, *_, **__: out.logits.mean() * WEIGHTS["loss"]}),
    ],
)
def test_a_callback_may_not_change_what_the_loss_reads(kind, more, folder):
    trainer = scripts.language_model(folder, kind=kind, trainer={"callbacks": [Annealing()], **more})
    training = Training.from_trainer(trainer)
    resolve_settings(training, TrainingSettings(steps=10, global_batch_size=8))
    CallbackGuard(training, build(training.model, 0))
    with pytest.raises(UserError, match="changed `loss`, which training reads"):
        training.on_metrics(1, {"loss": 1.0})


def test_a_callback_sees_the_logs_and_may_stop(folder):
    seen = []

    class Watching(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            seen.append((state.global_step, logs["loss"]))
            control.should_training_stop = len(seen) == 2

    trainer = scripts.language_model(folder, trainer={"callbacks": [Watching()]}, logging_steps=2)
    resolve_settings(
        training := Training.from_trainer(trainer), TrainingSettings(steps=10, globalBatchSize=8)
    )
    assert [training.on_metrics(step, {"loss": step}) for step in (1, 2, 3, 4)] == [False] * 3 + [True]
    assert seen == [(2, 1.5), (4, 3.5)]
