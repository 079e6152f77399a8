"""The model that a recipe starts from: its folder, configuration and tokenizer."""

import copy
import inspect
import json
import math
import re
from pathlib import Path
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.huggingface.params import invalid, suggestion
from autostage.runtime.model.stored_dtypes import keep_stored_dtypes
from autostage.runtime.user_code.frames import summary
from autostage.runtime.weights.origins import save_with_adapter
from autostage.runtime.weights.peft_models import ADAPTER_CONFIG, ADAPTER_STEM
from autostage.runtime.weights.stored_files import stored_tensors

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_GENERATION_CONFIG = "generation_config.json"
_USUAL_LENGTH = 1024
_SAME_PREDICTIONS = re.compile(r"drop|jitter|loss|^output_|use_cache|_implementation|pad_token_id")
"""The settings of a configuration that change only how the model trains, or how fast it runs."""


class PretrainedFolder:
    """A causal language model's files, downloaded if `model` is a name on the Hub."""

    def __init__(self, model: str, overrides: dict[str, Any] | None, revision: str | None = None) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        is_local = Path(model).expanduser().is_dir()
        if is_local and revision:
            raise invalid("revision", f" is for a model on the Hub, and {model} is a folder; remove it")
        self.path = Path(model).expanduser().resolve() if is_local else _download(model, revision)
        self._commit = self.path.name if revision else None
        self.name = str(self.path) if is_local else model
        """What an adapter calls its base model, so that it loads from any directory."""
        _check_files(self.path, model)
        self.config = self._load(transformers.AutoConfig, "configuration")
        self.text_config = self.config.get_text_config(decoder=True)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise invalid("model", f": {model} is a {self.config.model_type}, not a causal language model")
        if getattr(self.config, "quantization_config", None):
            raise invalid("model", f": {model} is quantized; name the model that it was made from")
        changed = [key for key, value in (overrides or {}).items() if self._override(key, value)]
        self._predicts_as_stored = all(map(_SAME_PREDICTIONS.search, changed))
        self.tokenizer = self._load(transformers.AutoTokenizer, "tokenizer")
        if not (self.path / "tokenizer.json").is_file() and _lacks_vocabulary(self.tokenizer):
            raise invalid("model", f": {model} has no tokenizer; add its files with save_pretrained")
        self.stop_tokens: list[int] = []
        """Tokens at which the trained model must stop generating, beside those of its base."""
        self._precision = "fp32"

    @property
    def base_revision(self) -> str | None:
        """The commit that an adapter names for its base, if the job has pinned one. A branch could move."""
        return self._commit if self._predicts_as_stored else None

    @property
    def tokenizer_files(self) -> list[Path]:
        return sorted(file for pattern in _TOKENIZER_FILES for file in self.path.glob(pattern))

    @property
    def selects_logits(self) -> bool:
        """Whether `logits_to_keep` takes other positions for each row, as it does in later releases."""
        import transformers

        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        takes_it = "logits_to_keep" in inspect.signature(kind.forward).parameters
        return takes_it and hasattr(inspect.getmodule(kind), "slice_logits_to_keep")

    @property
    def ignores_padding(self) -> bool:
        """Whether a row's result is the same beside any other. Some rotary embeddings follow the longest."""
        rope = str(getattr(self.text_config, "rope_parameters", None))
        balances = getattr(self.text_config, "output_router_logits", False)
        return not (balances or "dynamic" in rope or "longrope" in rope)

    def checked_length(self, field: str, length: int | None) -> int:
        """Returns the most tokens that a sample may have."""
        positions = getattr(self.text_config, "max_position_embeddings", None) or math.inf
        if length is not None and not 2 <= length <= positions:
            raise invalid(field, f" must be from 2 to {positions} for {self.name}")
        return length or int(min(_USUAL_LENGTH, positions))

    def configure(self, settings: TrainingSettings) -> None:
        self._precision = settings.precision

    def build_trained(self) -> Any:
        """Builds the model to train in full. That takes fp32, since bf16 would round small updates away.

        Under bf16 the passes see rounded weights already, so those are what is saved.
        """
        model = self._build(torch.float32)
        return keep_stored_dtypes(model) if self._precision == "bf16" else model

    def build_frozen(self) -> Any:
        """Builds the base of an adapter."""
        stored = stored_tensors(self.path).values()
        largest = max(stored, key=lambda tensor: math.prod(tensor.shape))  # The configuration may be wrong.
        is_narrow = self._precision == "bf16" and largest.dtype.itemsize == 2
        model = self._build(torch.bfloat16 if is_narrow else torch.float32)
        if not self._predicts_as_stored:
            save_with_adapter(model)
            model.name_or_path = model.config.name_or_path = ""  # No loader must take the original for it.
        return model

    def save_beside(self, output: Path) -> None:
        """Adds the tokenizer to a saved model or adapter, and any stop token that it has newly learnt."""
        self.tokenizer.save_pretrained(output)
        files = [file for folder in (output, self.path) if (file := folder / _GENERATION_CONFIG).is_file()]
        generation = json.loads(files[0].read_bytes()) if files else {}
        own = generation.get("eos_token_id", getattr(self.text_config, "eos_token_id", None))
        known = [own] if isinstance(own, int) else list(own or ())
        if missing := [token for token in self.stop_tokens if token not in known]:
            generation["eos_token_id"] = known + missing
            generation.pop("_from_model_config", None)
            (output / _GENERATION_CONFIG).write_text(json.dumps(generation, indent=2))

    def _build(self, dtype: torch.dtype) -> Any:
        """Builds the model, whose values come later from `Training.weights`.

        Like `from_pretrained`, it leaves the generator as it was, so a seed gives the adapter that it gives
        in a plain script.
        """
        import transformers

        with torch.random.fork_rng(devices=[]):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
        _keep_in_fp32(model)
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def _load(self, kind: Any, what: str) -> Any:
        try:
            return kind.from_pretrained(self.path, trust_remote_code=False)
        except Exception as error:  # Each format of file fails in its own way.
            raise invalid(
                "model",
                f": the {what} of {self.name} cannot be loaded ({summary(error)}); check its files. A model "
                "that is newer than transformers needs an upgrade, and one with its own code an entrypoint",
            ) from None

    def _override(self, key: str, value: Any) -> bool:
        """Returns whether the setting has changed."""
        owner = self.config if hasattr(self.config, key) else self.text_config
        if not hasattr(owner, key):
            hint = suggestion(key, list(owner.to_dict()))
            raise invalid("config", f": {self.name} has no setting {key!r}{hint}")
        present = getattr(owner, key)
        is_number = type(present) is float or (type(present) is int and isinstance(value, str))
        try:
            if is_number and value is not None:
                value = int(value) if type(present) is int and value.isdecimal() else float(value)
            setattr(owner, key, value)
        except Exception as error:  # A configuration checks its fields with errors of its own.
            raise invalid(f"config.{key}", f" cannot be {value!r}: {summary(error)}") from None
        return bool(value != present)


def _lacks_vocabulary(tokenizer: Any) -> bool:
    """For a folder without its files, transformers makes a tokenizer that turns any text into nothing."""
    return len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2


def _keep_in_fp32(model: Any) -> None:
    """Widens the tensors that a model wants in fp32 whatever its dtype. Only `from_pretrained` does that."""
    if patterns := getattr(model, "_keep_in_fp32_modules_strict", None):
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and any(re.search(p.replace("*", ".*"), name) for p in patterns):
                tensor.data = tensor.data.float()


def _check_files(folder: Path, model: str) -> None:
    has_adapter = any(folder.glob(f"{ADAPTER_STEM}.*"))
    if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")) and not has_adapter:
        return
    if has_adapter or (folder / ADAPTER_CONFIG).is_file():
        raise invalid(
            "model",
            f": {model} is an adapter; merge it into its base with PEFT's merge_and_unload, write the model "
            "and its tokenizer to a folder with save_pretrained, and name that folder",
        )
    raise invalid(
        "model",
        f": {model} needs a config.json and safetensors weights; load it with from_pretrained, write it to "
        "a folder with save_pretrained, and name that folder",
    )


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*_TOKENIZER_FILES, "model*.safetensors"]
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"])
        )
    except Exception as error:
        at, also = (f" at the revision {revision!r}", " and spec.params.revision") if revision else ("", "")
        raise UserError(
            f"spec.params.model: {model} is not a folder, and could not be downloaded{at} "
            f"({summary(error)}); check the name{also}, and set HF_TOKEN in the template for a gated model",
            "DownloadFailed",
        ) from None
