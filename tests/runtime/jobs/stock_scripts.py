"""Scripts as tutorials have them: default settings, shuffled data, and sets that fill no whole batches."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import patch

import datasets
import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from autostage.runtime import Training
from tests.runtime.jobs.trainer_scripts import texts


def text_classifier(folder, callbacks=None, **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def rows(count, seed):
        lines = texts(count, seed)
        data = datasets.Dataset.from_dict({"text": lines, "label": [int("w1 " in line) for line in lines]})
        return data.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)

    def compute_metrics(prediction):
        logits, labels = prediction
        return {"accuracy": (logits.argmax(-1) == labels).mean()}

    config = transformers.DistilBertConfig(vocab_size=300, dim=16, hidden_dim=16, n_layers=2, n_heads=2)
    arguments = {
        **{"learning_rate": 2e-3, "per_device_train_batch_size": 8, "num_train_epochs": 3},
        **{"weight_decay": 0.01, "warmup_steps": 0.25, "eval_strategy": "epoch", "save_strategy": "epoch"},
        **{"load_best_model_at_end": True, "metric_for_best_model": "accuracy"},
    }
    return transformers.Trainer(
        model=transformers.AutoModelForSequenceClassification.from_config(config),
        args=transformers.TrainingArguments(f"{folder}/classifier", **arguments | changes),
        train_dataset=rows(26, 0),
        eval_dataset=rows(11, 1),
        processing_class=tokenizer,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=compute_metrics,
        callbacks=callbacks,
    )


def lora_tuner(folder, **changes):
    import peft
    import trl

    with patch.dict(os.environ, CI="true"):  # TRL then sends no telemetry.
        return trl.SFTTrainer(
            folder,
            args=trl.SFTConfig(f"{folder}/sft", **changes),
            train_dataset=datasets.Dataset.from_dict({"text": texts(13)}),
            peft_config=peft.LoraConfig(r=4, lora_dropout=0.05, task_type="CAUSAL_LM"),
        )


def trainer_job(script, folder, changes=None):
    return Training.from_trainer(globals()[script](folder, **changes or {}))


class Watching(transformers.TrainerCallback):
    """Writes down what a callback can see, and kills its process once."""

    def __init__(self, path, kill_at=None):
        self.path, self.kill_at = Path(path), kill_at

    def on_log(self, args, state, control, logs=None, **_):
        if state.global_step == self.kill_at and not (marker := self.path.with_suffix(".killed")).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        seen = [state.global_step, state.epoch, len(state.log_history), state.best_metric, logs.get("loss")]
        with self.path.open("a") as file:
            print(json.dumps(seen), file=file)


def watched_job(folder, path, kill_at=None):
    changes = {"neftune_noise_alpha": 5, "train_sampling_strategy": "group_by_length", "logging_steps": 5}
    return Training.from_trainer(text_classifier(folder, [Watching(path, kill_at)], **changes))


def images(count):
    pixels = torch.randn(count, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(pixels, pixels.flatten(1)[:, :3].argmax(1))


class Digits(L.LightningDataModule):
    def __init__(self, drop_last=False):
        super().__init__()
        self.drop_last = drop_last

    def setup(self, stage=None):
        if stage == "fit" or stage is None:
            self.train_set, self.val_set = random_split(images(41), [30, 11])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=8, shuffle=True, drop_last=self.drop_last)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=8)


class DigitReader(L.LightningModule):
    def __init__(self, hidden_size=16, learning_rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(
            nn.Flatten(), nn.Linear(16, hidden_size), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden_size, 3)
        )
        self.val_accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=3)

    def forward(self, x):
        return F.log_softmax(self.model(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.nll_loss(self(x), y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.val_accuracy.update(torch.argmax(logits, dim=1), y)
        self.log("val_loss", F.nll_loss(logits, y), prog_bar=True)
        self.log("val_acc", self.val_accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)]


def digits_job(drop_last=False):
    best = L.pytorch.callbacks.ModelCheckpoint(monitor="val_acc", mode="max")
    trainer = L.Trainer(min_epochs=1, max_epochs=3, accelerator="auto", devices=1, callbacks=[best])
    return Training.from_lightning(DigitReader, Digits(drop_last), trainer)


def loaders_job():
    training, validation = DataLoader(images(30), 8, shuffle=True), DataLoader(images(11), 8)
    return Training.from_lightning(DigitReader, training, L.Trainer(max_epochs=3), validation)
