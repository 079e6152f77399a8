"""Models and data for plans that divide a sample's tokens."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from autostage.runtime import Training
from tests.runtime.jobs.zoo import VOCABULARY, sgd

WIDTH, HEADS = 32, 4
_FILLERS = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def _ids(lengths):
    generator = torch.Generator().manual_seed(3)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def _text(data, length):
    """Returns the samples and their collate function. Of padded text, the second batch is very short."""
    if data in ("plain", "packed"):
        samples = [{"input_ids": ids, "labels": ids} for ids in _ids([length] * 40)]
        for index, sample in enumerate(samples if data == "packed" else ()):
            sample["position_ids"] = torch.arange(length) % (3 + index % 4)
        return samples, None
    lengths = [2 + index % 2 if index // 8 == 1 else 4 + index * 5 % 7 + index // 8 for index in range(40)]
    samples = [{"input_ids": i, "attention_mask": torch.ones_like(i), "labels": i} for i in _ids(lengths)]

    def collate(batch):
        side = "left" if data == "left-padded" else "right"
        return {
            key: pad_sequence([s[key] for s in batch], True, fill, side) for key, fill in _FILLERS.items()
        }

    return samples, collate


def language_model(family, data="plain", length=13, evaluate=False, **options):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    if family in ("mixtral", "qwen3_moe"):
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        sizes |= {"output_router_logits": True, "router_aux_loss_coef": 0.1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes | options
    )
    samples, collate = _text(data, length)
    return Training(
        lambda: transformers.AutoModelForCausalLM.from_config(config),
        samples,
        sgd,
        collate_fn=collate,
        eval_dataset=samples[:11] if evaluate else None,
    )


class _ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (gradient.norm() + 1e-6) * 0.01


@torch.library.custom_op("long_contexts::clip_gradient", mutates_args=())
def _clip_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_clip_gradient.register_fake(torch.empty_like)
_clip_gradient.register_autograd(_ClippedGradient.backward)


class Layer(nn.Module):
    def __init__(self, habit, dropout):
        super().__init__()
        self.habit, self.dropout = habit, dropout
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        if habit == "stock":
            self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        if habit == "mixing":
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        if habit == "bias":
            self.bias = nn.Parameter(torch.randn(HEADS, 32, 32))

    def attend(self, x):
        samples, length, _ = x.shape
        past = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
        if self.habit == "stock":
            return self.attention(x, x, x, attn_mask=~past, need_weights=False)[0]
        if self.habit == "unflatten":
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4).unbind()
        else:
            q, k, v = (t.view(samples, length, HEADS, -1).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        if self.habit == "window":  # Its keys are also put together in place.
            k, halves = k.new_empty(k.shape), k.chunk(2, -1)
            k[..., :4], k[..., 4:] = halves[1], halves[0]
        if self.habit == "written":
            mixed = (q @ k.mT / 3).masked_fill(~past, -torch.inf).softmax(-1) @ v
        elif self.habit == "window":
            hidden = torch.full((length, length), -1e9, device=x.device)
            mixed = F.scaled_dot_product_attention(q, k, v, hidden.triu(1) + hidden.tril(-3))
        elif self.habit == "bias":
            mixed = F.scaled_dot_product_attention(q, k, v, self.bias[:, :length, :length])
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, dropout_p=self.dropout * self.training, is_causal=True
            )
        return self.out(mixed.transpose(1, 2).reshape(samples, length, WIDTH))

    def forward(self, x):
        x = x + F.dropout(self.attend(self.norm(x)), self.dropout, self.training)
        if self.habit == "mixing":
            x = self.convolution(x.mT).mT + x.cumsum(1) / 8 - x.mean(1, keepdim=True)
            x = _ClippedGradient.apply(x) + x
            x[:, 1:] += x[:, :-1].tanh()
            x[:, 0] = 1.0
        if self.habit == "scatter":  # Its index reaches only the first token.
            x = x.scatter(2, x.new_zeros(x.shape[0], 1, 1, dtype=torch.long), 3.0)
        if self.habit == "custom op":
            x = _clip_gradient(x) + x
        y = self.down(self.up(x).relu_())
        y[..., :4] *= 2
        y += x
        return y


class Written(nn.Module):
    def __init__(self, habits, dropout):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(1, 32, WIDTH) / 4)
        self.layers = nn.ModuleList(Layer(habit, dropout) for habit in habits)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, labels, attention_mask=None):
        x = self.embed(input_ids) + self.places[:, : input_ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1))
        size = x[:, 1:].square().mean() + F.mse_loss(x, torch.ones_like(x))
        accuracy = (logits.argmax(-1) == labels).float().mean()
        return {"loss": loss + size / 100, "accuracy": accuracy, "largest": x.max(), "size": size}


def written(habits=("plain", "plain"), data="plain", length=13, dropout=0.0, logs=False):
    """With `logs` it has named values and evaluation data."""
    samples, collate = _text(data, length)
    return Training(
        lambda: Written(habits, dropout),
        samples,
        sgd,
        loss=lambda model, batch: model(**batch) if logs else model(**batch)["loss"],
        collate_fn=collate,
        eval_dataset=samples[16:24] if logs else None,
    )


def dropping():
    """Logs how many pairs of tokens lose the very same units, which chance would hardly bring about."""

    def loss(model, batch):
        x = model.layers[0](model.embed(batch["input_ids"]))
        dropped = F.dropout(x, 0.5)
        kept = (dropped != 0).float()
        differences = (kept[:, :, None] - kept[:, None]).abs().sum(-1)
        return {"loss": dropped.square().mean(), "alike": ((differences == 0).sum(-1) > 1).sum()}

    return Training(lambda: Written(["plain"], 0.2), _text("plain", 16)[0], sgd, loss=loss)
