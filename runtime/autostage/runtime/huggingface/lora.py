"""Turns the `lora` parameter into a PEFT adapter on the pretrained model."""

import dataclasses
import re
import warnings
from contextlib import suppress
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, ValidationError

from autostage.runtime.huggingface.params import Number, Whole, invalid, invalid_value, require, suggestion
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.user_code.frames import summary


class _Options(BaseModel):
    """The keys of `LoraConfig` that are known to train rightly. Their defaults are PEFT's.

    The others need a pass over data, a loss of their own, or a base whose weights they have changed.
    """

    r: Whole = Field(8, ge=1)
    lora_alpha: Number = 8
    lora_dropout: Number = Field(0.0, lt=1)
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[Whole] | Whole | None = None
    layers_pattern: list[str] | str | None = None
    rank_pattern: dict[str, Whole] | None = None
    alpha_pattern: dict[str, Number] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[Whole] | dict[str, list[Whole]] | None = None
    ensure_weight_tying: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: Literal[True, False, "gaussian", "orthogonal"] = True
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"


class LoraAdapter:
    """Checked keys of PEFT's `LoraConfig`, and the factory of a model with that adapter."""

    def __init__(self, given: dict[str, Any]) -> None:
        require("peft")
        import peft

        defaults = dataclasses.asdict(peft.LoraConfig())
        for key in sorted(given.keys() - _Options.model_fields.keys()):
            if key not in defaults:
                hint = suggestion("r" if key == "rank" else key, list(_Options.model_fields))
                raise invalid("lora", f": LoraConfig has no key {key!r}{hint}")
            if key == "revision" and given[key]:
                raise invalid("lora.revision", " belongs beside the model; move it to spec.params.revision")
            if given[key] != defaults[key]:
                raise invalid(f"lora.{key}", " is not supported; remove it, or write an entrypoint")
        try:
            self.options = _Options.model_validate(given)
        except ValidationError as error:
            raise invalid_value(error, "lora") from None

    def build(self, pretrained: PretrainedFolder) -> Any:
        """Returns the frozen model with an adapter in fp32."""
        import peft

        options, base = self.options, pretrained.build_frozen()
        keys = options.model_dump(exclude_unset=True, exclude_none=True) | {"task_type": options.task_type}
        if float(options.lora_alpha).is_integer():  # Some servers read it as an integer.
            keys["lora_alpha"] = int(options.lora_alpha)
        names = [name for name, _ in base.named_modules()]
        unfit = [name for name, module in base.named_modules() if _only_seems_linear(module)]
        if unfit and str(options.target_modules).lower() == "all-linear":
            given = options.exclude_modules or []
            keys["exclude_modules"] = (
                "|".join([given, *map(re.escape, unfit)]) if isinstance(given, str) else given + unfit
            )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it by itself.
                model = peft.get_peft_model(base, peft.LoraConfig(**keys), revision=pretrained.base_revision)
        except (TypeError, ValueError, re.error) as error:
            _require_pattern_matches(options.target_modules, names)
            raise invalid("lora", f" does not fit {pretrained.name}: {summary(error)}") from None
        for name in unfit:
            if isinstance(layer := base.get_submodule(name), peft.tuners.lora.Linear):
                raise invalid(
                    "lora.target_modules",
                    f" includes {name}, a {type(layer.base_layer).__name__}, whose result is not a linear "
                    "layer's, so PEFT cannot add to it; leave it out, and to train it, add "
                    f"{name.rpartition('.')[2]}.weight to lora.target_parameters",
                )
        _require_matches("target_modules", model.active_peft_config.target_modules, names, ".")
        _require_matches("modules_to_save", options.modules_to_save, names, "")
        for weight in model.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.data = weight.data.float()
        return model


def _only_seems_linear(module: torch.nn.Module) -> bool:
    """Whether it is a `Linear` that does not give one tensor of its outputs, such as a router of experts.

    PEFT would wrap it, and fail in the first pass. Trying it on the meta device reads no weight.
    """
    if not isinstance(module, torch.nn.Linear) or type(module).forward is torch.nn.Linear.forward:
        return False
    tensors = (*module.named_parameters(), *module.named_buffers())
    empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors}
    inputs = torch.empty(1, 1, module.in_features, dtype=module.weight.dtype, device="meta")
    try:
        result = torch.func.functional_call(module, empty, (inputs,))
    except Exception:  # It takes other inputs than a linear layer.
        return True
    return not isinstance(result, torch.Tensor) or result.shape != (1, 1, module.out_features)


def _require_pattern_matches(wanted: Any, names: list[str]) -> None:
    """PEFT takes text for a regular expression, and says only that `q_proj, v_proj` was not found."""
    if isinstance(wanted, list) and "all-linear" in wanted:
        raise invalid("lora.target_modules", " has all-linear in a list; write it alone, without brackets")
    if not isinstance(wanted, str) or wanted.lower() == "all-linear":
        return
    with suppress(re.error):
        if any(re.fullmatch(wanted, name) for name in names):
            return
    raise invalid(
        "lora.target_modules",
        f" is the text {wanted!r:.80}, which is no regular expression for a module's whole name; give a "
        "list, as in [q_proj, v_proj], or all-linear",
    )


def _require_matches(key: str, wanted: Any, names: list[str], border: str) -> None:
    """Refuses a listed name that ends no module's name. PEFT passes over it if another matches."""
    for target in () if wanted is None or isinstance(wanted, str) else sorted(wanted):
        if not any(f".{name}".endswith(border + target) for name in names):
            hint = suggestion(target, sorted({name.rpartition(".")[2] for name in names}))
            raise invalid(f"lora.{key}", f": the model has no module {target!r}{hint}")
