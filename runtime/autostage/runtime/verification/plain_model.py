"""The reference's model, from the user's factory and from what the manual promises of it.

It imports nothing of the runtime's own way to build or load a model, so that a fault there shows.
"""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from autostage.runtime.model.modes import keeps_modes
from autostage.runtime.model.with_reference import WithReference
from autostage.runtime.training import Training


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def plain_model(training: Training, seed: int) -> nn.Module:
    chosen: dict[nn.Module, bool] = {}
    train = nn.Module.train

    def recording_train(module: nn.Module, mode: bool = True) -> nn.Module:
        callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        if not any(code.co_name == "from_pretrained" or code is train.__code__ for code in callers):
            chosen[module] = mode
        return train(module, mode)

    seed_everything(seed)
    with patch.object(nn.Module, "train", recording_train), _loading_bases(training) as bases:
        model = training.model()
    _enter_training(model, chosen)
    parts = [model.model, model.reference] if isinstance(model, WithReference) else [model]
    for part in parts if training.weights is not None else ():
        _load(part, training, has_base=any(module in bases for module in part.modules()))
    return model


@contextmanager
def _loading_bases(training: Training) -> Iterator[list[nn.Module]]:
    """Loads a PEFT model's base before its adapters are added, as a script does. Yields those bases."""
    bases: list[nn.Module] = []
    if training.weights is None or "peft" not in sys.modules:
        yield bases
        return
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    def loading_first(kind: Any) -> Any:
        construct = kind.__init__

        def load_and_construct(wrapper: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
            if model not in bases:
                bases.append(model)
                with torch.random.fork_rng(devices=[]):
                    _load(model, training, has_base=False)
            construct(wrapper, model, *args, **kwargs)

        return patch.object(kind, "__init__", load_and_construct)

    with loading_first(PeftModel), loading_first(BaseTuner):
        yield bases


def _load(model: nn.Module, training: Training, has_base: bool) -> None:
    assert training.weights is not None
    path = Path(training.weights)
    if (path / "adapter_config.json").is_file() and getattr(model, "peft_config", None):
        from peft import set_peft_model_state_dict

        set_peft_model_state_dict(model, load_file(path / "adapter_model.safetensors"))
    else:
        model.load_state_dict(_stored_state(path, model, converts=not has_base), strict=False)


def _enter_training(model: nn.Module, chosen: dict[nn.Module, bool]) -> None:
    """Calls `model.train()` as a training loop would, but keeps what the factory set to eval mode."""
    if keeps_modes(model):
        return
    if model.training:
        in_eval_mode = [module for module in model.modules() if not module.training]
        model.train()
        for module in in_eval_mode:
            module.training = False
    for part in model.modules():
        if (
            _is_from_transformers(part)
            and not part.training
            and any(p.requires_grad for p in part.parameters())
        ):
            inner = [module for module in list(part.modules())[1:] if module in chosen]
            if not any(chosen[module] and module.training for module in inner):
                part.train()
                for module in inner:
                    module.train(chosen[module])


def _is_from_transformers(module: Any) -> bool:
    return hasattr(module, "from_pretrained") and hasattr(module, "config")


def _stored_state(path: Path, model: Any, converts: bool) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        stored |= load_file(file)
    prefix, state = f"{getattr(model, 'base_model_prefix', '')}.", {}
    for key in model.state_dict():
        if found := [name for name in (key, key.removeprefix(prefix), prefix + key) if name in stored]:
            state[key] = stored[found[0]]
    converts &= _is_from_transformers(model) and (path / "config.json").is_file()
    if converts and len(state) < len(stored):
        # transformers renames and fuses the weights of some checkpoints.
        loaded, report = type(model).from_pretrained(
            path, config=model.config, dtype=model.dtype, output_loading_info=True
        )
        return {key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]}
    return state
