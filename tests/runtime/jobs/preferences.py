"""Jobs whose collators make several rows of a sample, and language models with adapters."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training


def _sgd(named):
    return torch.optim.SGD([p for _, p in named if p.requires_grad], lr=0.1, momentum=0.9)


def _pairs(count, seed):
    generator = torch.Generator().manual_seed(seed)

    def ids():
        return torch.randint(
            1, 64, (int(torch.randint(6, 20, (), generator=generator)),), generator=generator
        )

    return [{"chosen": ids(), "rejected": ids()} for _ in range(count)]


def _padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def stacked(samples):
    return _padded([sample[key] for key in ("chosen", "rejected") for sample in samples])


def interleaved(samples):
    return _padded([sample[key] for sample in samples for key in ("chosen", "rejected")])


def apart(samples):
    return {key: _padded([sample[key] for sample in samples])["input_ids"] for key in ("chosen", "rejected")}


def choices(samples):
    rows = [row for s in samples for row in (s["chosen"], s["rejected"], s["chosen"].flip(0))]
    return _padded(rows) | {"labels": torch.stack([sample["chosen"][0] % 3 for sample in samples])}


COLLATORS = {"stacked": stacked, "interleaved": interleaved, "apart": apart, "choices": choices}


def _ranked(chosen, rejected):
    return -F.logsigmoid(chosen - rejected).mean()


def _contrastive(scores, batch):
    views, count = torch.stack([scores.sin(), scores.cos()], 1), len(scores)
    similar = (views @ views.T).masked_fill(torch.eye(count, dtype=torch.bool), -9.0)
    return F.cross_entropy(similar, (torch.arange(count) + count // 2) % count)


SCORE_LOSSES = {
    "chunk": lambda s, _: _ranked(*s.chunk(2)),
    "split": lambda s, _: _ranked(*s.split(len(s) // 2)),
    "halves": lambda s, _: _ranked(s[: len(s) // 2], s[len(s) // 2 :]),
    "two rows": lambda s, _: _ranked(*s.view(2, -1)),
    "joined again": lambda s, _: (s - torch.cat([s.chunk(2)[0]] * 2)).square().mean(),
    "swapped": lambda s, _: (s - s.roll(len(s) // 2, 0).detach()).square().mean(),
    "neighbours": lambda s, _: (s - s.roll(1, 0)).square().mean(),
    "strides": lambda s, _: _ranked(s[::2], s[1::2]),
    "two columns": lambda s, _: _ranked(*s.view(-1, 2).unbind(1)),
    "summed strides": lambda s, _: (s[::2] - s[1::2]).sigmoid().sum(),
    "best of three": lambda s, batch: F.cross_entropy(s.view(-1, 3), batch["labels"]),
    "centred": lambda s, _: _ranked(*(s * s.mean()).chunk(2)),
    "by place": lambda s, _: (s * torch.arange(len(s))).tanh().mean(),
    "contrastive": _contrastive,
}


class Scorer(nn.Module):
    """A reward model: it scores each row at its last token."""

    def __init__(self, branches):
        super().__init__()
        self.branches = branches
        self.embed, self.mix, self.head = nn.Embedding(64, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, input_ids, attention_mask):
        hidden = self.mix(self.embed(input_ids).cumsum(1)).tanh()
        if self.branches and hidden.isnan().any():
            hidden = hidden.nan_to_num()
        return self.head(hidden[torch.arange(len(hidden)), attention_mask.sum(1) - 1]).squeeze(1)


def scored(collator, loss, branches=False):
    def compute(model, batch):
        return SCORE_LOSSES[loss](model(batch["input_ids"], batch["attention_mask"]), batch)

    return Training(
        lambda: Scorer(branches),
        _pairs(40, 0),
        _sgd,
        compute,
        COLLATORS[collator],
        eval_dataset=_pairs(13, 1),
    )


def _llama(dtype="float32"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(1)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config).to(getattr(torch, dtype))


def _with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return get_peft_model(model, LoraConfig(**settings))


def _log_likelihoods(model, batch):
    picked = model(**batch).logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])
    return (picked.squeeze(-1) * batch["attention_mask"][:, 1:]).sum(-1)


def dpo(reference, collator="stacked", policy_first=False, with_gradient=False):
    """`reference` is a frozen model in a "closure", the "disabled" adapter, or a "second" adapter."""
    frozen = _llama().eval().requires_grad_(False) if reference == "closure" else None

    def build():
        model = _llama() if frozen else _with_lora(_llama())
        if reference == "second":
            model.add_adapter("reference", model.peft_config["default"])
            model.set_adapter("default")
        if with_gradient:  # It then reaches this weight through the reference too.
            model.get_input_embeddings().weight.requires_grad_(True)
        return model

    @torch.set_grad_enabled(with_gradient)
    def of_reference(model, batch):
        if reference == "closure":
            return _log_likelihoods(frozen, batch)
        if reference == "disabled":
            with model.disable_adapter():
                return _log_likelihoods(model, batch)
        model.set_adapter("reference")
        result = _log_likelihoods(model, batch)
        model.set_adapter("default")
        return result

    def loss(model, batch):
        if collator == "apart":
            width = sum(ids.shape[1] for ids in batch.values())
            ids = torch.cat([F.pad(ids, (0, width - ids.shape[1])) for ids in batch.values()])
            batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        if policy_first:
            ratios = _log_likelihoods(model, batch) - of_reference(model, batch)
        else:
            ratios = -of_reference(model, batch) + _log_likelihoods(model, batch)
        return _ranked(*(0.1 * ratios).chunk(2))

    return Training(build, _pairs(40, 0), _sgd, loss, COLLATORS[collator])


def _labelled(samples):
    batch = _padded([sample["chosen"] for sample in samples])
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def _packed(rows):
    """Each row is a list of documents."""
    ids = _padded([torch.cat(row) for row in rows])["input_ids"]
    positions = _padded([torch.cat([torch.arange(len(ids)) for ids in row]) for row in rows])["input_ids"]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def document_by_document(model, samples):
    """The loss of packed samples, from one pass for each document."""
    documents = [ids[None] for sample in samples for ids in sample.values()]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in documents)
    return total / sum(ids.numel() - 1 for ids in documents)


_ROWS = {
    "padded": _labelled,
    "packed": lambda samples: _packed([list(sample.values()) for sample in samples]),
    "one row": lambda samples: _packed([list(itertools.chain(*(sample.values() for sample in samples)))]),
}


def lora(rows="padded", dtype="float32", checkpointing=None, **settings):
    def build():
        model = _llama(dtype)
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
            model.enable_input_require_grads()
        return _with_lora(model, **settings)

    return Training(build, _pairs(40, 0), _sgd, collate_fn=_ROWS[rows])


def adversarial():
    """The critic is frozen while it judges for the generator, and trained on its own term."""

    def loss(model, batch):
        made = model[0](batch[0])
        model[1].requires_grad_(False)
        fooled = F.softplus(-(made @ model[1].weight.T + model[1](made))).mean()
        model[1].requires_grad_(True)
        return fooled + F.softplus(model[1](made.detach())).mean()

    data = [(row,) for row in torch.randn(40, 6, generator=torch.Generator().manual_seed(0))]
    return Training(lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1)), data, _sgd, loss)
