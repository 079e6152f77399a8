"""Lightning modules, which train alone or as jobs."""

import importlib

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autostage.runtime import Training


def points(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


class Points(L.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.train_set, self.held_out = points(16), points(21, seed=1)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size)

    def val_dataloader(self):
        return DataLoader(
            self.held_out, 5, collate_fn=lambda rows: tuple(map(torch.stack, zip(*rows, strict=True)))
        )

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]


class Classifier(L.LightningModule):
    def __init__(self, lr=0.3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) + torch.arange(3, device=self.device)
        loss = F.cross_entropy(logits, batch[1])
        self.log_dict({"train_loss": loss, "confidence": logits.softmax(1).amax(1).mean().item()})
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Measured(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy, self.f1 = torchmetrics.Accuracy("multiclass", num_classes=3), _f1()
        self.mean_loss, self.worst = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()
        self.others, self.outputs = torchmetrics.MetricCollection({"f1": _f1()}, prefix="all_"), []

    def training_step(self, batch, batch_idx):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.f1(logits, batch[1])
        self.others.update(logits, batch[1])
        self.log("val_f1", self.f1)
        self.mean_loss.update(F.cross_entropy(logits, batch[1], reduction="none"))
        self.log("v/loss", self.mean_loss)
        self.outputs.append(
            {"logits": logits, "right": (logits.argmax(1) == batch[1]).sum(), "n": len(logits)}
        )

    def on_validation_epoch_end(self):
        self.log_dict(self.others.compute())
        self.log("median", torch.cat([each["logits"] for each in self.outputs]).median())
        self.log(
            "right", sum(each["right"] for each in self.outputs) / sum(each["n"] for each in self.outputs)
        )
        self.worst(1 - self.others.compute()["all_f1"])
        self.log("worst", self.worst.compute())
        self.others.reset()
        self.outputs.clear()


def _f1():
    return torchmetrics.F1Score("multiclass", num_classes=3, average="macro")


class Warming(Classifier):
    def setup(self, stage):
        self.total = 2 * self.trainer.max_steps / self.trainer.world_size

    def on_train_epoch_end(self):
        """Left over from a template."""

    def configure_optimizers(self):
        steps = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(
            [{"params": self.net[0].parameters()}, {"params": self.net[2:].parameters()}]
        )
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: 30 * (step + 1) / (self.total + steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}


class Counting(Classifier):
    def training_step(self, batch, batch_idx):
        weight = 1 + self.current_epoch / 4 + self.global_step / 10 + batch_idx * 0.5
        return weight * F.cross_entropy(self.net(batch[0]), batch[1])


class Patient(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class Pretrained(Classifier):
    """Its encoder has dropout, and is in eval mode as `from_pretrained` would leave it."""

    def __init__(self):
        super().__init__()
        transformers = importlib.import_module("transformers")
        config = transformers.DistilBertConfig(vocab_size=3, dim=6, hidden_dim=8, n_layers=1, n_heads=2)
        self.encoder = transformers.DistilBertModel(config)
        self.encoder.eval()

    def training_step(self, batch, batch_idx):
        encoded = self.encoder(inputs_embeds=batch[0][:, None]).last_hidden_state[:, 0]
        return F.cross_entropy(self.net(encoded) * (2 if self.training else 1), batch[1])


class AllInEvalMode(Pretrained):
    def on_fit_start(self):
        self.eval()


def job(module="Classifier", batch_size=8, trainer=None):
    if trainer is None:
        return Training.from_lightning(globals()[module], Points(batch_size))
    return Training.from_lightning(globals()[module], Points(batch_size), L.Trainer(**trainer))


def with_prebuilt_part():
    """As in Lightning's first tutorial, the layers are made before the module."""
    torch.manual_seed(0)
    net = Classifier().net

    def build():
        module = Classifier()
        module.net = net
        return module

    return build


def prebuilt_job():
    return Training.from_lightning(with_prebuilt_part(), Points())


def older_package():
    class Regressor(importlib.import_module("pytorch_lightning").LightningModule):
        def setup(self, stage):
            self.layer = nn.Linear(6, 3)

        def training_step(self, batch):
            return F.cross_entropy(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regressor, DataLoader(points(20), 8, drop_last=True)


def older_job():
    return Training.from_lightning(*older_package())


class Weighing(Classifier):
    """Gives `self.log` one of the usual kinds of `batch_size`."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def training_step(self, batch, batch_idx):
        self.log("noise", batch[0].mean(), batch_size=3)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        inputs, labels = batch
        weight = {
            "len": lambda: len(labels),
            "size": lambda: inputs.size(0),
            "constant": lambda: 7,
            "count": lambda: (labels > 0).sum(),
            "item": lambda: (labels > 0).sum().item(),
        }[self.kind]()
        self.log_dict({"val_loss": F.cross_entropy(self.net(inputs), labels)}, batch_size=weight)


def weighing_job(kind, held_out=21):
    validation = DataLoader(points(held_out, seed=1), 7)
    return Training.from_lightning(lambda: Weighing(kind), DataLoader(points(16), 8), None, validation)
