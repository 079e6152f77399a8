"""The reference's model, from the user's factory and from what the manual promises of it.

It imports nothing of the runtime's own way to build or load a model, so that a fault there shows.
"""

import random
import traceback
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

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
    with patch.object(nn.Module, "train", recording_train):
        model = training.model()
    _enter_training(model, chosen)
    if training.weights is not None:
        model.load_state_dict(_stored_state(Path(training.weights), model), strict=False)
    return model


def _enter_training(model: nn.Module, chosen: dict[nn.Module, bool]) -> None:
    """Calls `model.train()` as a training loop would, but keeps what the factory set to eval mode."""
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


def _stored_state(path: Path, model: Any) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        stored |= load_file(file)
    prefix, state = f"{getattr(model, 'base_model_prefix', '')}.", {}
    for key in model.state_dict():
        if found := [name for name in (key, key.removeprefix(prefix), prefix + key) if name in stored]:
            state[key] = stored[found[0]]
    if len(state) < len(stored) and _is_from_transformers(model) and (path / "config.json").is_file():
        # transformers renames and fuses the weights of some checkpoints.
        loaded, report = type(model).from_pretrained(
            path, config=model.config, dtype=model.dtype, output_loading_info=True
        )
        return {key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]}
    return state
