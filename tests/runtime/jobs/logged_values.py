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
        "median": logits[:, 0, 0].median(),
        "spread": logits[:, :, 1].std(),
        "ragged_median": logits[labels != -100].sum(-1).sort().values[0],
    }
    return values if model.training else {**values, "only_here": logits.mean()}


def job(form="masked", branches=False, ragged=False, metrics=False, anneals=False, in_python=False):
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
        if in_python:
            values |= {"as_float": float(mean.detach()), "in_python": math.exp(mean.item())}
            values |= {"as_int": int((labels > 0).sum())}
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


def with_values(values):
    """Returns a small job whose loss also returns `values(logits, labels)`."""

    def loss(model, batch):
        logits = model(batch[0])[0][:, 0]
        return {"loss": F.cross_entropy(logits, batch[1][:, 0]), **values(logits, batch[1][:, 0])}

    plain = job()
    plain.loss = loss
    return plain


def accuracy():
    def values(logits, labels):
        return {"accuracy": (logits.argmax(-1) == labels).float().mean(), "median": logits[:, 0].median()}

    return with_values(values)


def habits():
    def values(logits, labels):
        said, truth, first = logits.argmax(-1), labels.float(), logits[:, 0].detach()
        table = torch.zeros(CLASSES**2).index_add_(0, labels * CLASSES + said, torch.ones_like(truth))
        hits = (F.one_hot(said, CLASSES) * F.one_hot(labels, CLASSES)).sum(0)
        running, clipped = torch.zeros(()), first.clone()
        for column in range(2):
            running += logits[:, column].sum()
        clipped[labels == 0] = 0
        with torch.no_grad():
            top = (logits.topk(2).indices == labels[:, None]).any(-1).double().mean()
        return {
            "top_two": top,
            "own_logit": logits[torch.arange(len(labels)), labels].mean(),
            "by_place": (first * torch.arange(len(labels))).sum(),
            "r_squared": 1 - (first - truth).square().sum() / (truth - truth.mean()).square().sum(),
            "macro_recall": (hits / F.one_hot(labels, CLASSES).sum(0).clamp(min=1)).mean(),
            "confused": table.view(CLASSES, CLASSES).diagonal().sum() / table.sum(),
            "running": running,
            "clipped": clipped.mean(),
            "two_views": torch.cat([first, truth]).diff().abs().sum(),
            "any_right": (said == labels).any(),
            "norm": logits.norm(),
            "samples": len(labels),
            "elements": logits.numel(),
            "guarded": (said == labels).sum().item() / max((labels > 0).sum().item(), 1),
        }

    return with_values(values)


def sometimes():
    """Only some passes have each class's value, and one value pairs the samples."""

    def values(logits, labels):
        hits, scores = (logits.argmax(-1) == labels).float(), logits[:, 0].detach()
        by_class = {f"class_{c}": hits[labels == c].mean() for c in range(CLASSES) if (labels == c).any()}
        return {**by_class, "pairs": (scores[:, None] - scores).abs().mean()}

    return with_values(values)


def logged_pass_first():
    """A pass through the whole model serves only a value, and comes before the loss's."""

    def loss(model, batch):
        with torch.no_grad():
            backwards = model(batch[0].flip(1))[0].square().mean()
        return {"loss": F.cross_entropy(model(batch[0])[0][:, 0], batch[1][:, 0]), "backwards": backwards}

    training = job()
    training.loss = loss
    return training


class Experiment:
    """A job whose parts are methods of one object. The callbacks count, and may also change `beta`."""

    def __init__(self, changed_by, couples):
        self.changed_by, self.couples, self.beta, self.calls = changed_by, couples, 0.5, 0

    def loss(self, model, batch):
        logits = model(batch[0])[0][:, 0]
        penalty = self.beta * (logits.mean(0) if self.couples else logits).square().mean()
        loss = F.cross_entropy(logits, batch[1][:, 0]) + penalty
        return {"loss": loss, "penalty": penalty, "median": logits[:, 0].median()}

    def optimizer(self, named):
        sgd = torch.optim.SGD([weight for _, weight in named], lr=0.02, momentum=0.9)
        if self.changed_by == "hook":
            sgd.register_step_post_hook(lambda *_: self._anneal("hook"))
        return sgd

    def on_metrics(self, step, values):
        self.calls += 1
        self._anneal("on_metrics")

    def compute_metrics(self, outputs):
        self.calls += 1
        self._anneal("compute_metrics")
        return {}

    def _anneal(self, caller):
        self.beta *= 2 if caller == self.changed_by else 1


def one_object(changed_by=None, couples=False, has_values=True):
    own, training = Experiment(changed_by, couples), job()
    training.loss = own.loss if has_values else lambda model, batch: {"loss": own.loss(model, batch)["loss"]}
    training.optimizer = own.optimizer
    training.on_metrics, training.compute_metrics = own.on_metrics, own.compute_metrics
    return training


def language_model():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )

    def loss(model, batch):
        tokens, labels = batch
        output = model(tokens, attention_mask=torch.ones_like(tokens), labels=labels, use_cache=False)
        hits, mask = output.logits[:, :-1].argmax(-1) == labels[:, 1:], labels[:, 1:] != -100
        return {**output, "accuracy": hits.sum() / mask.sum(), "perplexity": output.loss.exp()}

    training = job(ragged=True)
    training.model, training.loss = lambda: transformers.LlamaForCausalLM(config), loss
    return training


def contrastive():
    def loss(model, batch):
        logits = model(batch[0])[0]
        scores, own = logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits))
        matched = (scores.argmax(-1) == own).float().mean()
        return {"loss": F.cross_entropy(scores, own), "matched": matched, "score": scores.mean()}

    training = job()
    training.loss, training.eval_dataset = loss, samples(8, 1)
    return training
