"""Jobs with frozen weights, and with models that their own libraries load."""

from pathlib import Path

import torch
from torch import nn

from autostage.runtime import Training
from autostage.runtime.model.stored_dtypes import keep_stored_dtypes
from autostage.runtime.model.with_reference import WithReference

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}


def new_model(family="Llama", **changes):
    import transformers

    settings = {"vocab_size": 600, "num_hidden_layers": 1, "tie_word_embeddings": True, **SIZES, **changes}
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**settings))


def save_base(folder, family="Llama", dtype=torch.float32, **changes):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model = new_model(family, **changes).to(dtype)
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 0])
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"?": 0, "word": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def tokens():
    rows = torch.randint(600, (16, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def sgd(named):
    return torch.optim.SGD([weight for _, weight in named if weight.requires_grad], lr=0.5, momentum=0.9)


def tuned(base, by_weights=True, lora=None, prompt=False, reference=False, stored_dtypes=False):
    """With `by_weights` the factory leaves the base to `Training.weights`."""
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    def pretrained():
        if by_weights:
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.float32)
        return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    def model():
        built = keep_stored_dtypes(pretrained()) if stored_dtypes else pretrained()
        if prompt:
            return peft.get_peft_model(
                built, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            )
        if lora is not None:
            return peft.get_peft_model(built, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **lora))
        return WithReference(built, pretrained()) if reference else built

    def loss(net, batch):
        result = net(**batch, use_cache=False)
        if not reference:
            return result.loss
        return result.loss + (result.logits - net.reference(**batch, use_cache=False).logits).square().mean()

    saving = AutoTokenizer.from_pretrained(base).save_pretrained
    return Training(model, tokens(), sgd, loss, weights=base if by_weights else None, on_save=saving)


class Layers(nn.Module):
    """`first` and `drifting` are frozen, `early` is trained for a step, and `random` is in no file."""

    def __init__(self):
        super().__init__()
        self.first, self.drifting, self.early, self.random, self.last = (nn.Linear(8, 8) for _ in range(5))
        for layer in (self.first, self.drifting, self.random):
            layer.requires_grad_(False)

    def forward(self, x):
        x = self.last(self.random(self.early(self.drifting(self.first(x).tanh()).tanh())))
        return x.square().mean() + self.drifting.weight.square().sum()


def partly_frozen(weights, hooked=False, calls=None):
    """With `hooked`, a hook writes to a frozen weight from step 3 on. `on_save` adds a line to `calls`."""
    built = []

    def model():
        built.append(Layers())
        return built[-1]

    def optimizer(named):
        made, steps = sgd(named), [0]

        def after_step(*_):
            steps[0] += 1
            built[-1].early.requires_grad_(False)
            if steps[0] >= 3:
                built[-1].drifting.weight.data.mul_(3)

        if hooked:
            made.register_step_post_hook(after_step)
        return made

    def on_save(folder):
        (folder / "note.txt").write_text("saved")
        with Path(calls).open("a") as file:
            file.write("call\n")

    data = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))
    loss = lambda net, batch: net(batch)  # noqa: E731
    return Training(
        model, data, optimizer, loss, eval_dataset=data, weights=weights, on_save=calls and on_save
    )
