"""Jobs whose losses return values beside themselves."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training

CLASSES, LENGTH, WIDTH = 5, 6, 8


class Tagger(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.branches, self.beta = branches, 0.5
        self.embedding = nn.Embedding(20, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH)) for _ in range(2)
        )
        self.head, self.gain = nn.Linear(WIDTH, CLASSES), nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.branches and x.abs().sum() < 0:
            x = -x
        first = self.blocks[0]
        inner = first[1](first[0](x))
        x = x + first[2](inner)
        return self.head(x + self.blocks[1](x)) * self.gain, inner


def samples(count, seed, ragged=False):
    generator, rows = torch.Generator().manual_seed(seed), []
    for index in range(count):
        tokens = torch.randint(20, (LENGTH,), generator=generator)
        labels, kept = tokens % CLASSES, 1 + index * 7 % 11 % LENGTH
        labels[kept:] = -100
        rows.append((tokens[: kept + 1], labels[: kept + 1]) if ragged else (tokens, labels))
    return rows


def padded(rows):
    tokens, labels = zip(*rows, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def of_tokens(model, logits, labels, loss):
    """The values that padding does not change."""
    mask, hits = labels != -100, logits.argmax(-1) == labels
    return {
        "accuracy": hits.sum() / mask.sum(),
        "selected": hits[mask].float().mean(),
        "guarded": (hits & mask).float().sum() / mask.sum().clamp(min=1),
        "labels_seen": mask.sum(),
        "perplexity": loss.exp(),
        "read": hits.sum().item() / mask.sum().item(),
        "per_sample": 100 * (hits.sum().item() / len(labels)),
        "constant": 3,
        "gain": model.gain,
    }


def of_everything(model, logits, labels, inner, loss):
    said, is_zero = logits.argmax(-1) == 0, labels == 0
    values = {
        "first_stage": inner.abs().mean(),
        "rmse": F.mse_loss(logits[..., 0], is_zero.float()).sqrt(),
        "largest": logits.max(),
        "f1": 2 * (said & is_zero).sum() / (said.sum() + is_zero.sum() + 1),
        "by_size": logits[:, 0].square().sum() / labels.shape[0],
        "kept_dimension": said.reshape(-1).float().sum(0, keepdim=True).mul_(100.0 / labels.size(0)),
        "weights": model.head.weight.square().sum(),
        "annealed": model.beta * logits.square().mean(),
        "as_float": float(loss.detach()),
        "in_python": math.exp(loss.item()),
        "median": logits[:, 0, 0].median(),
        "spread": logits[:, :, 1].std(),
        "ragged_median": logits[labels != -100].sum(-1).sort().values[0],
    }
    return values if model.training else {**values, "only_here": logits.mean()}


def job(form="masked", branches=False, ragged=False, metrics=False, anneals=False):
    built = []

    def model():
        built.append(Tagger(branches))
        return built[-1]

    def loss(model, batch):
        (logits, inner), labels = model(batch[0]), batch[1]
        # This mean comes before the loss's own, and has another count.
        early = logits[:, :, 0][labels > 1].mean()
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        mean = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        own = {"masked": mean, "sum": total, "mixed": 0.1 * total + mean}[form]
        values = {"early": early, "total": total, **of_tokens(model, logits, labels, mean)}
        if not ragged:
            values |= of_everything(model, logits, labels, inner, mean)
        rows = {"predictions": logits.argmax(-1).masked_fill(labels == -100, -100), "labels": labels}
        return {"loss": own, **values, **rows, "text": "ignored", 7: None}

    def optimizer(named):
        sgd = torch.optim.SGD([weight for _, weight in named], lr=0.02, momentum=0.9)
        if anneals:
            sgd.register_step_post_hook(lambda *_: setattr(built[-1], "beta", built[-1].beta * 2))
        return sgd

    return Training(
        model=model,
        dataset=samples(24, 0, ragged),
        eval_dataset=samples(13, 1, ragged),
        optimizer=optimizer,
        loss=loss,
        collate_fn=padded if ragged else None,
        compute_metrics=order_sensitive if metrics else None,
    )


def order_sensitive(outputs):
    places = torch.arange(outputs["labels"].numel()).view_as(outputs["labels"])
    return {"digest": (places * (outputs["labels"] + 3 * outputs["predictions"])).sum(), "rows": len(places)}


def with_values(values, training=None):
    """Returns a small job whose loss also returns `values(logits, labels)`."""

    def loss(model, batch):
        logits = model(batch[0])[0][:, 0]
        return {"loss": F.cross_entropy(logits, batch[1][:, 0]), **values(logits, batch[1][:, 0])}

    plain = training or job()
    plain.loss = loss
    return plain


def sometimes():
    """Only some passes have the value."""

    def values(logits, labels):
        return {"rare": logits[labels == 4].mean()} if (labels == 4).any() else {}

    return with_values(values)


def contrastive():
    def loss(model, batch):
        logits = model(batch[0])[0]
        scores, own = logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits))
        matched = (scores.argmax(-1) == own).float().mean()
        return {"loss": F.cross_entropy(scores, own), "matched": matched, "score": scores.mean()}

    training = job()
    training.loss, training.eval_dataset = loss, samples(8, 1)
    return training
