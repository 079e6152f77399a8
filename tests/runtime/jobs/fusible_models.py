"""Tiny language models with the heads, losses and norms that fused ops stand for."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.language_models import pad_to_longest
from tests.runtime.jobs.zoo import sgd

CLASSES, WIDTH, INNER, LENGTH = 88, 32, 44, 12


def samples(seed=1, count=40, ragged=False, classes=CLASSES):
    """Each has its own number of labels, and one has none."""
    generator, made = torch.Generator().manual_seed(seed), []
    for index in range(count):
        ids = torch.randint(classes, (4 + index * 5 % 9 if ragged else LENGTH,), generator=generator)
        made.append((ids, ids.masked_fill(torch.arange(len(ids)) >= (index * 7 + 5) % 13, -100)))
    return made


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH) / 4)

    def forward(self, x):
        return x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-5) * (1 + self.gain)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.last = nn.Embedding(CLASSES, WIDTH), Norm(), Norm()
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER)
        self.down, self.head = nn.Linear(INNER, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.columns = nn.Parameter(torch.randn(WIDTH, CLASSES) / 4)
        self.register_buffer("allowed", torch.arange(CLASSES).clamp(max=1).log())
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids):
        x = self.embed(ids)
        normed = self.norm(x)
        return self.last(x + self.down(self.up(normed) * F.gelu(self.gate(normed))))


def _flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def _shifted(model, hidden, labels):
    return _flat(model.head(hidden)[:, :-1].contiguous(), labels[:, 1:], label_smoothing=0.1)


def _capped(model, hidden, labels):
    return _flat((torch.tanh(hidden @ model.embed.weight.T / 2.0) * 2.0).float(), labels)


def _classes_second(model, hidden, labels):
    return F.cross_entropy((hidden @ model.columns + model.head.bias).transpose(1, 2), labels)


def _weighted(model, hidden, labels):
    each = _flat(model.head(hidden) * 0.5, labels, reduction="none").view_as(labels)
    return (each * (1 + labels % 3)).sum() / (labels != -100).sum()


def _gathered(model, hidden, labels):
    each = model.head(hidden).log_softmax(-1, dtype=torch.float32)[:, :-1]
    each = each.gather(-1, labels[:, 1:].clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return -F.logsigmoid(each.masked_fill(labels[:, 1:] == -100, 0).sum(-1) / 10).mean()


def _likelihood(model, hidden, labels):
    logits = model.head(hidden)[:, 1]
    return F.nll_loss(F.log_softmax(logits.float(), dim=1), labels[:, 0].clamp(min=0), ignore_index=0)


def _selected(model, hidden, labels):
    mask = labels != -100
    return F.cross_entropy(model.head(hidden)[mask], labels[mask])


def _accuracy_first(model, hidden, labels):
    logits = model.head(hidden)
    with torch.no_grad():
        mean_class = logits[:, :-1].argmax(-1).float().mean()
    loss = F.cross_entropy(logits.float().view(-1, CLASSES), labels.roll(1, 1).view(-1))
    return {"loss": loss, "mean_class": mean_class}


def _accuracy_apart(model, hidden, labels):
    logits = model.head(hidden)
    return {
        "loss": _flat(logits[:, :-1], labels[:, 1:]),
        "mean_class": logits.max(-1).indices.float().mean(),
        "unshifted": _flat(logits.detach(), labels),
    }


def _logged_logits(model, hidden, labels):
    logits = model.head(hidden)
    return {"loss": _flat(logits, labels), "size": logits.float().square().mean()}


def _with_penalty(model, hidden, labels):
    logits = model.head(hidden)
    return _flat(logits, labels) + 0.1 * logits.float().square().mean()


def _changed_in_place(model, hidden, labels):
    logits = model.head(hidden)
    logits[:, :, 0] = -5.0
    return _flat(logits, labels)


def _class_weights(model, hidden, labels):
    return _flat(model.head(hidden).float(), labels, weight=torch.linspace(0.1, 2, CLASSES))


def _fewer_classes(model, hidden, labels):
    return _flat(model.head(hidden)[..., :50], labels.clamp(max=49))


def _hooked(model, hidden, labels):
    widened = hidden.bfloat16().float()
    widened.register_hook(lambda gradient: -gradient)
    return _flat(model.head(model.norm(widened)), labels)


def _in_fp32(model, hidden, labels):
    with torch.autocast(hidden.device.type, enabled=False):
        return _flat(model.head(hidden), labels)


def _ruled_out(model, hidden, labels):
    return _flat(F.linear(hidden, model.head.weight, model.allowed), labels.masked_fill(labels == 0, -100))


def _bias_alone(model, hidden, labels):
    with torch.no_grad():
        logits = hidden @ model.columns
    return _flat(logits + model.head.bias, labels)


def _odd_gains(model, hidden, labels):
    with torch.no_grad():
        fixed = 1 + model.norm.gain
    masked = 1 + model.last.gain
    masked[:8] = 0.0
    for gain in (fixed, masked):
        hidden = hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True)) * gain
    return _flat(model.head(hidden), labels)


LOSSES = {
    function.__name__[1:]: function
    for function in (
        *(_shifted, _capped, _classes_second, _weighted, _gathered, _likelihood, _selected, _accuracy_first),
        *(_accuracy_apart, _logged_logits, _with_penalty, _changed_in_place, _class_weights, _fewer_classes),
        *(_hooked, _in_fp32, _ruled_out, _bias_alone, _odd_gains),
    )
}


def hand_written(loss="shifted", ragged=False, evaluate=False, frozen_head=False):
    def model():
        built = HandWritten()
        built.head.requires_grad_(not frozen_head)
        return built

    return Training(
        model,
        samples(ragged=ragged),
        sgd,
        loss=lambda model, batch: LOSSES[loss](model, model(batch[0]), batch[1]),
        collate_fn=pad_to_longest if ragged else None,
        eval_dataset=samples(5, 11, ragged) if evaluate else None,
    )


def transformer(
    family="llama", layers=1, lora=False, ragged=False, evaluate=False, reads_logits=False, **options
):
    """A model of transformers, with its own loss and an accuracy. Only its evaluation `reads_logits`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": CLASSES,
        "hidden_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    config = AutoConfig.for_model(family, use_cache=False, initializer_range=0.2, **tokens | sizes | options)

    def model():
        built = AutoModelForCausalLM.from_config(config)
        if not lora:
            return built
        from peft import LoraConfig, get_peft_model

        return get_peft_model(built, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    def loss(model, batch):
        output = model(input_ids=batch[0], labels=batch[1])
        if reads_logits and not model.training:
            return output.loss + 0.01 * output.logits.square().mean()
        return {"loss": output.loss, "mean_class": output.logits.argmax(-1).float().mean()}

    return Training(
        model,
        samples(ragged=ragged, classes=config.vocab_size),
        sgd,
        loss=loss,
        collate_fn=pad_to_longest if ragged else None,
        eval_dataset=samples(5, 11, ragged, config.vocab_size) if evaluate else None,
    )


def large_vocabulary(habit=None):
    """Its logits are large enough to be fused unasked. It is only traced."""
    classes, settings = 2**13, {"temperature": 2.0, "lr": 0.1}

    def model():
        built = nn.Sequential(nn.Embedding(classes, 8), nn.Linear(8, classes))
        if habit == "hook":
            built[1].bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return built

    def loss(model, batch):
        logits = model(batch[0]) / settings["temperature"]
        if habit == "branch" and batch[0].shape[1] < 200:
            logits = logits * 2
        return _flat(logits.view(4, 512, classes) if habit == "fixed size" else logits, batch[1])

    def annealing(named):
        optimizer = sgd(named)
        optimizer.register_step_post_hook(lambda *_: settings.update(temperature=1.0))
        return optimizer

    def reading(named):
        return torch.optim.SGD([weight for _, weight in named], lr=settings["lr"])

    rows = [torch.arange(512 if index % 2 or habit != "branch" else 100) for index in range(64)]
    optimizer = annealing if habit == "annealing" else reading
    collate = pad_to_longest if habit == "branch" else None
    return Training(model, [(ids, ids) for ids in rows], optimizer, loss=loss, collate_fn=collate)
