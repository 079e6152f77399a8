"""Scripts for the trainers of transformers and TRL, which train alone or as jobs."""

import copy
import os
import signal
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import ExportableState

from autostage.runtime import Training

WORDS = [f"w{number}" for number in range(297)]
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARGUMENTS = {
    **{"per_device_train_batch_size": 8, "learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2},
    **{"max_steps": 10, "logging_steps": 1, "train_sampling_strategy": "sequential", "bf16": False},
    **{"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "per_device_eval_batch_size": 16},
}


def save_model(folder, **sizes):
    """Stored in bf16, so that loading it has to cast. Its embedding and head stay unread."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["pad", "eos", "?", *WORDS])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "pad", "eos_token": "eos"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=300, pad_token_id=0, eos_token_id=1, **SIZES | sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [" ".join(WORDS[i] for i in torch.randint(20, (n,), generator=generator)) + " " for n in lengths]


def _load(folder, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, dtype=torch.float32, **options)


def _arguments(folder, changes, kind=TrainingArguments):
    return kind(**{"output_dir": f"{folder}/never-written"} | ARGUMENTS | changes)


def _tokenized(tokenizer, count, seed=0):
    rows = datasets.Dataset.from_dict({"text": texts(count, seed)})
    return rows.map(lambda row: tokenizer(row["text"]), new_fingerprint="tokens")


def language_model(folder, kind=Trainer, model=None, trainer=None, **changes):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return kind(
        **{"model": model or _load(folder), **(trainer or {})},
        args=_arguments(folder, changes),
        train_dataset=_tokenized(tokenizer, 48),
        eval_dataset=_tokenized(tokenizer, 12, seed=1),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


def accumulating(folder, **changes):
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    return language_model(folder, **halves, label_smoothing_factor=0.1, **changes)


def with_metrics(folder, **changes):
    def accuracy(prediction):
        guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
        return {"accuracy": (guesses == labels)[labels != -100].mean()}

    metrics = {
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }
    return accumulating(folder, trainer=metrics, eval_strategy="steps", eval_steps=5, **changes)


def resized(folder, **changes):
    model = _load(folder)
    torch.manual_seed(1)
    model.resize_token_embeddings(320, mean_resizing=False)
    return language_model(folder, model=model, **changes)


def own_optimizer(folder, **changes):
    model = _load(folder)
    groups = [{"params": model.model.parameters()}, {"params": model.lm_head.parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return language_model(folder, model=model, trainer={"optimizers": (optimizer, scheduler)}, **changes)


def initialised(folder, **changes):
    def model_init():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **SIZES))

    chosen = {
        "model": None,
        "model_init": model_init,
        "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 1}),
    }
    return language_model(folder, trainer=chosen, **changes)


def loss_function(folder, **changes):
    model = _load(folder)

    def loss(outputs, labels, num_items_in_batch=None):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        decay = model.lm_head.weight.square().mean()
        return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch + 100 * decay

    return language_model(folder, model=model, trainer={"compute_loss_func": loss}, **changes)


class Distilling(Trainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.teacher = copy.deepcopy(self.model).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        with torch.no_grad():
            taught = self.teacher(**inputs).logits
        distance = F.mse_loss(outputs.logits, taught)
        self.log({"distance": distance.item()})
        return (outputs.loss + distance, outputs) if return_outputs else outputs.loss + distance


def distilling(folder, **changes):
    return language_model(folder, Distilling, **changes)


class Annealing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(**inputs).loss * (1 + self.state.global_step / self.state.max_steps)
        return (loss, {}) if return_outputs else loss


def annealing(folder, **changes):
    return language_model(folder, Annealing, **changes)


class Counting(transformers.TrainerCallback, ExportableState):
    """Writes its count at each step's log. It kills its process at `kill_at`, the first time only."""

    def __init__(self, path, stride, kill_at=None):
        self.path, self.stride, self.kill_at, self.count = path, stride, kill_at, 0

    def on_log(self, args, state, control, logs, **_):
        if "loss" not in logs:
            return
        if state.global_step == self.kill_at and not (mark := Path(f"{self.path}.killed")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        self.count += self.stride
        with Path(self.path).open("a") as file:
            print(f"{state.global_step}: {self.count}", file=file)

    def state(self):
        given = {"path": self.path, "stride": self.stride, "kill_at": self.kill_at}
        return {"args": given, "attributes": {"count": self.count}}


def counted(folder, path, restores, kill_at=None, **changes):
    callbacks = {"callbacks": [Counting(path, 3, kill_at)]}
    return language_model(
        folder, trainer=callbacks, restore_callback_states_from_checkpoint=restores, **changes
    )


def classifier(folder, **changes):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(1)
    return Trainer(
        model=_load(folder, transformers.AutoModelForSequenceClassification, num_labels=3),
        args=_arguments(
            folder, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, **changes}
        ),
        train_dataset=_tokenized(tokenizer, 48).add_column("label", [0, 1, 2] * 16),
        processing_class=tokenizer,
    )


def translator(folder, **changes):
    tokenizer, sizes = AutoTokenizer.from_pretrained(folder), {"d_model": 16, "d_ff": 16, "d_kv": 8}
    torch.manual_seed(1)
    config = transformers.T5Config(
        vocab_size=300, num_layers=1, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config)
    return transformers.Seq2SeqTrainer(
        model=model,
        args=_arguments(folder, changes, transformers.Seq2SeqTrainingArguments),
        train_dataset=_tokenized(tokenizer, 48).add_column("labels", tokenizer(texts(48, 2))["input_ids"]),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
    )


def _of_trl(name, folder, columns, changes, lora=False):
    import peft
    import trl

    def rows(count, seed):
        return datasets.Dataset.from_dict({key: texts(count, seed + i) for i, key in enumerate(columns)})

    args = _arguments(folder, {"pad_to_multiple_of": None, **changes}, getattr(trl, f"{name}Config"))
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]) if lora else None
    data = {"train_dataset": rows(400 if changes.get("packing") else 48, 0), "eval_dataset": rows(12, 5)}
    with patch.dict(os.environ, CI="true"):  # TRL then sends no telemetry.
        return getattr(trl, f"{name}Trainer")(folder, args=args, peft_config=adapter, **data)


def sft(folder, **changes):
    return _of_trl("SFT", folder, ["prompt", "completion"], changes)


def sft_packed_lora(folder, **changes):
    return _of_trl("SFT", folder, ["text"], {"packing": True, "max_length": 24, **changes}, lora=True)


def dpo(folder, **changes):
    return _of_trl("DPO", folder, ["prompt", "chosen", "rejected"], {"learning_rate": 0.001, **changes})


def dpo_lora(folder, **changes):
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    return _of_trl("DPO", folder, ["prompt", "chosen", "rejected"], halves | changes, lora=True)


def reward(folder, **changes):
    return _of_trl("Reward", folder, ["chosen", "rejected"], {"learning_rate": 0.001, **changes})


def job(script, folder, changes=None):
    return Training.from_trainer(globals()[script](folder, **changes or {}))
