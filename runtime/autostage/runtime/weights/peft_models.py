"""Tells a PEFT model's adapters from its base. It imports peft only if the job has."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import itemgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
FILE_PREFIX = "base_model.model."
"""What an adapter's file has before the base's names."""

_INDEPENDENT_TYPES = {"ADALORA", "BOFT", "IA3", "LOHA", "LOKR", "LORA", "OFT", "P_TUNING", "VERA"}
_INDEPENDENT_INITS = (True, False, "gaussian", "orthogonal")
_BASE_CHANGING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def adapter_configs(model: Any) -> dict[str, Any]:
    """Returns the configurations by name, if `save_pretrained` would save the model as adapters."""
    peft = sys.modules.get("peft")
    if peft and (isinstance(model, peft.PeftModel) or is_wrapped_by_transformers(model)):
        return dict(model.peft_config)
    return {}


def is_wrapped_by_transformers(model: nn.Module) -> bool:
    """Whether it got adapters from transformers' own `add_adapter`, which keeps its class and its names."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def base_of(model: Any) -> Any:
    return (
        model.get_base_model() if adapter_configs(model) and not is_wrapped_by_transformers(model) else model
    )


def main_adapter(model: Any) -> str:
    """Returns the name of the adapter that is saved at the top of a folder, and not in a subfolder."""
    return model.active_adapters()[0] if is_wrapped_by_transformers(model) else "default"


def base_key(model: nn.Module, key: str) -> str | None:
    """Returns the key that a `state_dict` entry had before PEFT wrapped anything. An adapter's has none."""
    if "peft" not in sys.modules:
        return key
    (*path, leaf), kept = key.split("."), []
    module: Any = model
    for name in path:
        if not (wrapped := _wrapped_children(module)):
            kept.append(name)
        elif name not in wrapped:
            return None
        module = getattr(module, name, None)
    return None if _wrapped_children(module) else ".".join([*kept, leaf])


def is_wrapped(key: str) -> bool:
    """Whether the entry is of a module of the base that an adapter has wrapped."""
    return ".base_layer." in key or ".original_module." in key


def adapter_file_keys(model: nn.Module, key: str) -> list[str]:
    """Returns the keys that a saved adapter may have for the entry; `NAME/KEY` is in that subfolder."""
    names, found = adapter_configs(model), []
    is_of_base = bool(names) and base_key(model, key) is not None
    key = FILE_PREFIX + key if is_wrapped_by_transformers(model) else key
    for name in names:
        short = key.replace(f".modules_to_save.{name}.", ".").replace(f"_vector.{name}.weight", "_vector")
        short = re.sub(rf"\.{re.escape(name)}(?=(\.weight|\.bias)?$)", "", key) if short == key else short
        if is_of_base or short != key:
            found += [f"{name}/{short}", *([short] if name == main_adapter(model) or len(names) == 1 else [])]
    return found


def any_reads_base(model: nn.Module) -> bool:
    configs = [
        config for module in model.modules() for config in vars(module).get("peft_config", {}).values()
    ]
    return any(map(_reads_base, configs))


def changes_base(config: Any) -> bool:
    """Whether the adapter's initialisation moves a part of the base's weights into the adapter."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_BASE_CHANGING_INITS)


def derived_weights(model: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, Callable[[Any], Any]]]:
    """Yields `modules_to_save`, DoRA's norms and trained tokens, each with its original and its formula."""
    if "peft" not in sys.modules:
        return
    from peft.utils.other import TrainableTokensWrapper

    state = model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        original = re.sub(r"\.modules_to_save\.[^.]+\.", ".original_module.", key)
        if original != key and torch.is_tensor(state.get(original)):
            yield tensor, state[original], lambda values: values
    for module in model.modules():
        if isinstance(layers := dict(module.named_children()).get("lora_magnitude_vector"), nn.ModuleDict):
            yield from (
                (layer.weight, module.get_base_layer().weight, _norm_of(layer)) for layer in layers.values()
            )  # type: ignore[misc]
        if isinstance(module, TrainableTokensWrapper) and not (tokens := module.token_adapter).tied_adapter:
            for name, indices in tokens.token_indices.items():
                for rows in (tokens.trainable_tokens_delta[name], tokens.trainable_tokens_original[name]):
                    yield rows, tokens.get_base_layer().weight, itemgetter(indices)


@contextmanager
def before_base_is_needed(prepare: Callable[[nn.Module], None]) -> Iterator[None]:
    """Calls `prepare(base)` before peft computes an adapter from the base's values, or loads a saved one."""
    if "peft" not in sys.modules:
        yield
        return
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner
    from transformers.integrations.peft import PeftAdapterMixin

    def injecting(tuner: Any, model: nn.Module, adapter_name: str, *_: Any, **__: Any) -> None:
        if _reads_base(tuner.peft_config[adapter_name]):
            prepare(model)

    def adding(model: Any, adapter_name: str, peft_config: Any, *_: Any, **__: Any) -> None:
        if peft_config.is_prompt_learning and _reads_base(peft_config):
            prepare(model.base_model)

    with (
        _calling_first(BaseTuner, "inject_adapter", injecting),
        _calling_first(PeftModel, "add_adapter", adding),
        _calling_first(PeftModel, "load_state_dict", lambda model, *_, **__: prepare(model.get_base_model())),
        _calling_first(PeftAdapterMixin, "load_adapter", lambda model, *_, **__: prepare(model)),
    ):
        yield


def _calling_first(kind: type, name: str, first: Callable[..., None]) -> AbstractContextManager[Any]:
    method = getattr(kind, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    return patch.object(kind, name, both)


def _reads_base(config: Any) -> bool:
    """Whether the adapter's first values may depend on the base's, other than as `derived_weights`."""
    init = getattr(config, "init_lora_weights", True)
    variants = {field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")}
    options = {"layer_replication", *variants} - {"use_dora"}
    return (
        config.peft_type.value not in _INDEPENDENT_TYPES
        or init not in _INDEPENDENT_INITS
        or any(getattr(config, option, None) for option in options)
        or (getattr(config, "use_dora", False) and init not in (True, "gaussian"))
    )


def _norm_of(dora_layer: Any) -> Callable[[Any], Any]:
    return lambda weight: dora_layer.get_weight_norm(weight=weight, lora_weight=0.0, scaling=0.0)


def _wrapped_children(module: Any) -> tuple[str, ...]:
    """For one of peft's wrappers, returns the children through which the base's own modules are reached."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, PeftModel | PeftMixedModel):
        return ("base_model",)
    if isinstance(module, BaseTuner):
        return ("model",)
    if isinstance(module, BaseTunerLayer):
        return ("base_layer",)
    return ("original_module", "token_adapter") if isinstance(module, AuxiliaryTrainingWrapper) else ()
