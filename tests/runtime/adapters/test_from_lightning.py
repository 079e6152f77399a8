"""`Training.from_lightning`, against Lightning's own Trainer."""

import importlib
import os
import threading
from functools import cache
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch.utils import data

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest, TrainingSettings
from autostage.runtime import Training
from autostage.runtime.adapters.common.loaders import LoaderParts
from autostage.runtime.adapters.lit.data_lock import data_lock
from autostage.runtime.adapters.lit.preparation import preparing
from autostage.runtime.model.deferred_init import build
from autostage.runtime.optim.factory import call_factories
from autostage.runtime.settings import resolve_settings
from autostage.runtime.tracer.callback_guard import CallbackGuard
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.adapters import in_process
from tests.runtime.jobs import lightning_scripts as scripts

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}

pytestmark = pytest.mark.filterwarnings("ignore")


def job(module, training=None, params=None, **pins):
    return in_process.job("lightning_scripts:job", {"module": module, **(params or {})}, training, **pins)


def fit(factory, *data, package="lightning.pytorch", **options):
    """Returns the values of each batch, with its loss, and those of each validation."""
    library, batches, validations = importlib.import_module(package), [], []

    class Recording(library.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            batches.append({n: float(v) for n, v in {**trainer.callback_metrics, **outputs}.items()})

        def on_validation_end(self, trainer, module):
            validations.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    torch.manual_seed(0)
    options |= {"max_steps": 10, "num_sanity_val_steps": 0, "enable_model_summary": False, **QUIET}
    library.Trainer(callbacks=Recording(), **options).fit(factory(), *data)
    return batches, validations


@cache
def their_logs(module):
    return fit(getattr(scripts, module), scripts.Points())


def assert_same(ours, theirs, name="loss"):
    torch.testing.assert_close(ours, [log[name] for log in theirs], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("module", ["Measured", "Warming", "Counting", "Pretrained", "AllInEvalMode"])
def test_a_plain_loop_over_the_training_has_lightnings_losses(module):
    training, spec = in_process.load(job(module))
    assert_same(in_process.losses(training, spec.training), their_logs(module)[0])


def test_the_older_package_works_with_a_loader_that_drops_samples():
    training, spec = in_process.load(in_process.job("lightning_scripts:older_job"))
    theirs, _ = fit(*scripts.older_package(), package="pytorch_lightning")
    assert_same(in_process.losses(training, spec.training), theirs)


def test_a_trainer_for_gpus_gives_its_accumulation_and_clipping():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    params = {"batch_size": 4, "trainer": {**options, "accelerator": "gpu", "strategy": "fsdp"}}
    training, spec = in_process.load(job("Classifier", {"microBatchSize": 4}, params))
    halves = [batch["loss"] for batch in fit(scripts.Classifier, scripts.Points(4), **options)[0]]
    theirs = [{"loss": one + other} for one, other in zip(halves[::2], halves[1::2], strict=True)]
    assert_same(in_process.losses(training, spec.training), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{}, {"replicas": 2}, {"stages": 2, "microbatches": 2}], ids=str)
def test_ranks_log_what_lightning_does(pins, tmp_path):
    harness.train(job("Measured", **pins), tmp_path)
    (batches, validations), ours = their_logs("Measured"), harness.read_metrics(tmp_path)
    for name in ("loss", "train_loss", "confidence", "accuracy"):
        assert_same([log[name] for log in ours], batches, name)
    for name in ("val_loss", "val_f1", "all_f1", "median", "right", "v/loss", "worst"):
        assert_same([log[f"eval_{name}"] for log in ours if "eval_loss" in log], validations, name)
    assert (tmp_path / "model" / "hparams.yaml").exists()


@pytest.mark.slow
@pytest.mark.parametrize("module", ["Counting", "Patient"])
def test_the_step_and_the_schedule_carry_over_a_resume(module, tmp_path):
    harness.train(job(module, {"steps": 4}, replicas=2), tmp_path)
    assert_same(harness.train(job(module), tmp_path).losses, their_logs(module)[0])


@pytest.mark.slow
def test_layers_that_were_built_before_the_module_train_in_stages(tmp_path):
    ours = harness.train(in_process.job("lightning_scripts:prebuilt_job", stages=2, microbatches=2), tmp_path)
    assert_same(ours.losses, fit(scripts.with_prebuilt_part(), scripts.Points())[0])


def test_only_a_step_that_reads_its_position_limits_the_plan():
    assert "current_epoch" in trace(*in_process.load(job("Counting"))).whole_reason
    graph = trace(*in_process.load(job("Warming")))
    assert (graph.whole_reason, graph.whole_weights_reason, graph.coupling_reason) == (None, None, None)


def settings_of(options, **manifest):
    with preparing():
        L.seed_everything(5)
        training = Training.from_lightning(scripts.Classifier, scripts.Points(), L.Trainer(**options))
    given = TrainingSettings.model_validate({"steps": 10, "globalBatchSize": 8, **manifest})
    return resolve_settings(training, given)


def test_the_scripts_settings_become_the_jobs():
    callbacks = [EarlyStopping("val_loss", patience=2), ModelCheckpoint(every_n_train_steps=3)]
    found = settings_of({"callbacks": callbacks, "max_epochs": 5, "check_val_every_n_epoch": 2})
    assert (found.seed, found.shuffle, found.eval_every_steps, found.checkpoint_every_steps) == (
        5,
        False,
        4,
        3,
    )
    assert found.keep_best == KeepBest(metric="val_loss", mode="min", patience=2)


@pytest.mark.parametrize(
    ("options", "manifest", "words"),
    [
        ({}, {"globalBatchSize": 16}, "batch size of 8 .*globalBatchSize: 16"),
        ({"devices": 2}, {}, "batch size of 16 .*2 devices"),
        ({"accumulate_grad_batches": 2}, {"globalBatchSize": 16}, "microBatchSize to 8"),
        ({"max_epochs": 3}, {}, "max_epochs=3.*training.steps: 10"),
        ({"precision": "bf16-mixed"}, {}, "training.precision: fp32"),
        ({"precision": "16-mixed"}, {}, "precision='16-mixed'"),
        ({"limit_train_batches": 1}, {}, "limit_train_batches=1"),
        ({"callbacks": StochasticWeightAveraging(0.1)}, {}, "StochasticWeightAveraging"),
        ({"min_epochs": 4, "callbacks": EarlyStopping("val_loss", patience=2)}, {}, "min_epochs=4.* 6 steps"),
        ({}, {"seed": 1}, r"seed_everything\(5\)"),
    ],
)
def test_a_setting_that_cannot_hold_is_named(options, manifest, words):
    with pytest.raises(UserError, match=words):
        settings_of(options, **manifest)


def test_a_loggers_settings_reach_its_tracker(tmp_path):
    def loggers(**options):
        wandb = WandbLogger("first", tmp_path, offline=True, project="digits", tags=["a", "b"], **options)
        return {"logger": [wandb, MLFlowLogger("trials", "second", save_dir=str(tmp_path))]}

    with patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true"):
        before = dict(os.environ)
        assert settings_of(loggers()).log_to == ["mlflow", "wandb"]
        assert {
            n: v for n, v in os.environ.items() - before.items() if n.startswith(("WANDB", "MLFLOW"))
        } == {
            **{
                "WANDB_NAME": "first",
                "WANDB_PROJECT": "digits",
                "WANDB_TAGS": "a,b",
                "WANDB_MODE": "offline",
            },
            **{"MLFLOW_EXPERIMENT_NAME": "trials", "MLFLOW_RUN_NAME": "second"},
        }
        with pytest.raises(UserError, match=r"WandbLogger\(config"):
            settings_of(loggers(config={"depth": 2}))


def _decay(module):
    module.net = None


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"automatic_optimization": False}, "automatic_optimization"),
        ({"on_after_backward": lambda self: self.zero_grad()}, "Changed.on_after_backward"),
        ({"optimizer_step": lambda self: None}, "Changed.optimizer_step"),
        ({"on_validation_epoch_end": _decay}, "`net` in Changed.on_validation_epoch_end"),
        ({"setup": lambda self, stage: self.logger}, "trainer.logger"),
    ],
)
def test_a_hook_that_would_not_run_is_named(members, words):
    with pytest.raises(UserError, match=words):
        Training.from_lightning(type("Changed", (scripts.Classifier,), members), scripts.Points())


def test_no_other_process_prepares_or_reads_the_data_meanwhile():
    admitted = []

    def read():
        with data_lock(writes=False):
            admitted.append("reader")

    class Downloading(scripts.Points):
        def prepare_data(self):
            reader.start()
            reader.join(0.2)
            admitted.append("writer")

    reader = threading.Thread(target=read)
    Training.from_lightning(scripts.Classifier, Downloading())
    reader.join()
    assert admitted == ["writer", "reader"]


def test_a_sampler_decides_the_samples():
    rows = list(range(10, 20))
    weighted = data.WeightedRandomSampler([0] * 8 + [1, 1], 6)
    drawn = list(LoaderParts.of(data.DataLoader(rows, 2, sampler=weighted), "it").dataset)
    assert len(drawn) == 6 and set(drawn) <= {18, 19}
    some = LoaderParts.of(data.DataLoader(rows, 2, sampler=data.SubsetRandomSampler([1, 3])), "it")
    assert (list(some.dataset), some.shuffle) == ([11, 13], True)
    with pytest.raises(UserError, match="batch_sampler=list"):
        LoaderParts.of(data.DataLoader(rows, batch_sampler=[[0], [1, 2]]), "it")


WEIGHTS = {"loss": 1.0}


class Scaled(scripts.Measured):
    """Its loss reads numbers in many places, and `change` runs at the end of each validation."""

    def __init__(self, change):
        super().__init__()
        self.change, self.factors, self.terms, self.scale, self.best = change, {"all": 1.0}, [1.0], 1.0, 0.0
        self.criterion = torch.nn.CrossEntropyLoss()
        self.register_buffer("temperature", torch.ones(()))

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) / self.temperature
        self.accuracy(logits, batch[1])
        scale = WEIGHTS["loss"] * self.factors["all"] * self.terms[0] * self.scale * self.hparams.lr
        return scale * self.criterion(logits, batch[1])

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.change(self)


def end_a_validation(change):
    training = Training.from_lightning(lambda: Scaled(change), points := scripts.Points())
    resolve_settings(training, TrainingSettings(steps=10, global_batch_size=8))
    built = call_factories(training, dict((model := build(training.model, 0)).named_parameters()))
    CallbackGuard(training, model)
    result = training.loss(model.eval(), list(points.held_out.tensors))
    with patch.dict(WEIGHTS):
        return training.compute_metrics({n: v for n, v in result.items() if n.startswith("<")}), built


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("loss", lambda _: WEIGHTS.update(loss=0.5)),
        ("all", lambda module: module.factors.update(all=0.5)),
        ("terms", lambda module: module.terms.insert(0, 0.5)),
        ("scale", lambda module: setattr(module, "scale", 0.5)),
        ("label_smoothing", lambda module: setattr(module.criterion, "label_smoothing", 0.5)),
        ("lr", lambda module: module.hparams.update(lr=0.5)),
        ("temperature", lambda module: module.temperature.mul_(0.5)),
        ("(weight|bias)", lambda module: module.freeze()),
        ("lr", lambda module: module.optimizers().param_groups[0].update(lr=0.1)),
    ],
)
def test_the_end_of_a_validation_may_not_change_what_training_reads(name, change):
    with pytest.raises(UserError, match=f"`{name}`, which training reads"):
        end_a_validation(change)


def test_the_end_of_a_validation_may_keep_state_of_its_own():
    def change(module):
        module.best += 1
        module.outputs = []
        module.accuracy.reset()
        module.net.eval()
        module.log("best", module.best * module.optimizers().param_groups[0]["lr"])

    assert end_a_validation(change)[0]["best"] == 0.3


def weighing(kind, held_out, **pins):
    return in_process.job("lightning_scripts:weighing_job", {"kind": kind, "held_out": held_out}, **pins)


@pytest.mark.parametrize(("kind", "held_out"), [("count", 21), ("item", 21), ("constant", 20)])
def test_a_logged_batch_size_that_would_change_the_mean_is_named_at_the_trace(kind, held_out):
    with pytest.raises(UserError, match=r"self.log\('val_loss', batch_size"):
        trace(*in_process.load(weighing(kind, held_out)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "held_out"), [("len", 20), ("size", 20), ("constant", 21)])
def test_a_logged_batch_size_that_counts_the_samples_gives_lightnings_mean(kind, held_out, tmp_path):
    harness.train(weighing(kind, held_out, stages=2, microbatches=2), tmp_path)
    loaders = data.DataLoader(scripts.points(16), 8), data.DataLoader(scripts.points(held_out, seed=1), 7)
    theirs = fit(lambda: scripts.Weighing(kind), *loaders)[1][-1]["val_loss"]
    assert harness.read_metrics(tmp_path)[-1]["eval_val_loss"] == pytest.approx(theirs, rel=1e-4)
