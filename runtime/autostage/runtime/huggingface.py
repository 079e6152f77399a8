"""A built-in entrypoint: fine-tunes a Hugging Face causal language model on a text file."""

from pathlib import Path
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import summary

_WANTED_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]


class _Windows:
    """The text's tokens, cut into consecutive samples of one length."""

    def __init__(self, path: str, tokenizer: Any, length: int) -> None:
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"spec.params: {path} cannot be read as UTF-8 text ({summary(error)}); give a file in the "
                "code ConfigMap or on a mounted volume",
                "InvalidData",
            ) from None
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) < length:
            raise UserError(
                f"spec.params: {path} has {len(tokens)} tokens, and one sample takes {length}; "
                "give more text or a lower sequence_length",
                "InvalidData",
            )
        self._samples = torch.tensor(tokens).unfold(0, length, length)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self._samples[index], "labels": self._samples[index]}


def causal_lm(
    model: str,
    text: str,
    sequence_length: int = 128,
    eval_text: str | None = None,
    optimizer: str = "adamw",
    lr: float = 5e-5,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
    warmup_steps: int = 0,
    config: dict[str, Any] | None = None,
) -> Training:
    """`model` is a name on the Hub or a folder. `config` overrides entries of its configuration."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            "this entrypoint needs transformers; install autostage with its `transformers` extra",
            "InvalidEntrypoint",
        ) from None
    optimizers = {
        "adamw": lambda named: torch.optim.AdamW(named, lr=lr, weight_decay=weight_decay),
        "sgd": lambda named: torch.optim.SGD(named, lr=lr, momentum=momentum, weight_decay=weight_decay),
    }
    if optimizer not in optimizers:
        raise UserError(f"spec.params.optimizer is {optimizer!r}; use adamw or sgd", "InvalidEntrypoint")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = _folder(model)
    if not ((folder / "config.json").is_file() and any(folder.glob("*.safetensors"))):
        raise UserError(
            f"spec.params.model: {model} needs a config.json and safetensors weights; load it with "
            "from_pretrained, write it to a folder with save_pretrained, and name that folder",
            "InvalidEntrypoint",
        )
    configuration = transformers.AutoConfig.from_pretrained(folder)
    for key, value in (config or {}).items():
        if not hasattr(configuration, key):
            raise UserError(f"spec.params.config: {model} has no setting {key!r}", "InvalidEntrypoint")
        # Kubernetes delivers 0.0 as 0.
        setattr(configuration, key, float(value) if isinstance(getattr(configuration, key), float) else value)
    positions = getattr(configuration, "max_position_embeddings", None) or sequence_length
    if not isinstance(sequence_length, int) or not 2 <= sequence_length <= positions:
        raise UserError(
            f"spec.params.sequence_length must be from 2 to {positions} for {model}", "InvalidEntrypoint"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = transformers.AutoModelForCausalLM

    def save_beside_model(output: Path) -> None:
        tokenizer.save_pretrained(output)
        if (generation := folder / "generation_config.json").is_file():
            (output / generation.name).write_bytes(generation.read_bytes())

    training = Training(
        model=lambda: kind.from_config(configuration, dtype=torch.float32),
        dataset=_Windows(text, tokenizer, sequence_length),
        eval_dataset=_Windows(eval_text, tokenizer, sequence_length) if eval_text else None,
        optimizer=optimizers[optimizer],
        loss=lambda network, batch: network(**batch, use_cache=False).loss,
        weights=folder,
        on_save=save_beside_model,
    )
    if warmup_steps:
        training.scheduler = lambda built: torch.optim.lr_scheduler.LambdaLR(
            built, lambda step: min(1.0, (step + 1) / warmup_steps)
        )
    return training


def _folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model).resolve()
    try:
        return Path(snapshot_download(model, allow_patterns=_WANTED_FILES, ignore_patterns=["*/*"]))
    except Exception as error:
        raise UserError(
            f"spec.params.model: {model} is not a folder, and could not be downloaded ({summary(error)}); "
            "check the name, and set HF_TOKEN in the template for a gated model",
            "DownloadFailed",
        ) from None
