"""Shows by experiment that a model keeps the documents of a packed row apart.

Only `position_ids` mark their borders. State-space, convolution and linear-attention layers carry one
document into the next, and some attention code ignores the marks too, depending on the library's release.
"""

import copy
import math
import warnings
from typing import Any

import torch

from autostage.runtime.huggingface.params import invalid
from autostage.runtime.user_code.frames import summary

_LENGTHS = (5, 7, 4)
_VOCABULARY = 32
_LARGEST_MINIATURE = 2**27
"""In weights. A model that stays larger has sizes under names that are not known here."""
_HEADS = ("num_attention_heads", "num_key_value_heads")
_SMALL = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size"), 16),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 8
    ),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "n_inner"), 16),
}


def require_isolation(config: Any) -> None:
    """Raises unless a narrow copy of the model gives packed documents the logits that they have alone."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            if _isolates(_miniature(config)):
                return
        problem = "lets one document of a packed row affect the next"
    except Exception as error:  # Any of hundreds of architectures may refuse to be shrunk, in its own way.
        problem = f"cannot be shown to keep the documents of a packed row apart ({summary(error)})"
    raise invalid("packing", f": this {config.model_type} model {problem}; set packing to false")


def _isolates(model: Any) -> bool:
    documents = [torch.randint(_VOCABULARY, (1, length)) for length in _LENGTHS]
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    packed = model(input_ids=torch.cat(documents, 1), position_ids=positions, use_cache=False).logits
    alone = torch.cat([model(input_ids=ids, use_cache=False).logits for ids in documents], 1)
    return bool((packed - alone).norm() < 1e-4 * alone.norm())


def _miniature(config: Any) -> Any:
    """Builds the model with every one of its layers, which may differ, but with a single head."""
    import transformers

    config = copy.deepcopy(config)
    _shrink(config.get_text_config(decoder=True))
    for name in ("vision_config", "audio_config"):  # Text never reaches these.
        for depth in ("num_hidden_layers", "depth"):
            if hasattr(tower := getattr(config, name, None), depth):
                setattr(tower, depth, 1)

    def build() -> Any:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    with torch.device("meta"):
        if build().num_parameters() > _LARGEST_MINIATURE:
            raise ValueError("it cannot be made small enough to try")
    model = build().eval()
    for weight in model.parameters():  # A layer that starts at zero would hide what it lets through.
        if not weight.any():
            weight.normal_(std=0.1)
    return model


def _shrink(config: Any) -> None:
    sizes: dict[str, Any] = dict(_SMALL)
    if heads := getattr(config, "num_attention_heads", None):
        width = math.ceil(config.hidden_size / heads / 8) * 8  # The kernel for experts wants whole vectors.
        sizes |= dict.fromkeys(_HEADS, 1) | {"hidden_size": width, "word_embed_proj_dim": width}
    for name, size in sizes.items():
        present = getattr(config, name, None)
        if isinstance(present, int | list) and not isinstance(getattr(type(config), name, None), property):
            setattr(config, name, [size] * len(present) if isinstance(present, list) else size)
    if getattr(config, "pad_token_id", None) is not None:
        config.pad_token_id = 0
