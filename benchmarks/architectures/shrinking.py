"""One rule that makes any transformers configuration tiny. It knows fields' names, and no model's."""

import inspect
import re
from typing import Any

VOCABULARY, IMAGE_SIZE, LAYERS = 128, 64, 2

_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(num|n)_blocks|(en|de)coder_layers"
_SIZES = {
    _LAYERS: LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*(state_size|d_state|state_dim)|.*chunk_size": 8,
    r"(sliding|attention)_window|local_radius": 8,
    r"patch_size": 16,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|.*lora_rank": 16,
    r"(n|num)_(group|groups)|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r".*heads?|num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(moe_)?(n|num)_(local_|routed_)?experts": 4,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim).*|d_ff|n_inner|d_inner|dff|hidden_dim": 48,
    r".*(hidden|embedding|embed)_(size|dim)|hidden_size_.*|d_model|n_embd|emb_dim|dim": 32,
    r"word_embed_proj_dim": 32,
    r"lru_width|d_embed|true_hidden_size|intra_bottleneck_size|(input|output)_embedding_size": 32,
    r"max_.*position.*|n_positions|n_ctx|max_seq_len": 64,
    r"image_size": IMAGE_SIZE,
}
_WIDTHS = r".*(size|dim|width|channels|rank|heads?|d_model|n_embd|d_kv|groups?)"
_NOISE = r".*(drop|jitter|noise).*"
_NEEDED = {"head_dim": 16, "vocab_size": VOCABULARY}
"""Some configurations have no default for these."""
_SPECIAL_TOKENS = {"pad": 0, "bos": 1, "eos": 2}


def shrunk(config: Any, keeps_widths: bool) -> dict[str, Any]:
    """The arguments for a tiny one of its class, without noise. Some widths depend on others in ways that no
    name shows, so an architecture may have to keep them all."""
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    depths = {value for name, value in fields.items() if re.fullmatch(_LAYERS, name) and type(value) is int}
    accepted, arguments = inspect.signature(type(config).__init__).parameters, {}
    for name, value in fields.items():
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            named = {"model_type": value.model_type} if value.model_type else {}
            arguments[name] = {**named, **shrunk(value, keeps_widths)}
        elif name in accepted and (small := _field(name, value, depths, keeps_widths)) != value:
            arguments[name] = small
    return arguments


def _field(name: str, value: Any, depths: set[int], keeps_widths: bool) -> Any:
    if name.endswith(("token_id", "token_index", "_index")) and _is_large_token(value):
        return _SPECIAL_TOKENS.get(name.partition("_")[0], 3)
    if name in ("pad_token_id", "decoder_start_token_id") and value is None:
        return 0
    if value is None and name in _NEEDED and not keeps_widths:
        return _NEEDED[name]
    if type(value) is float and re.fullmatch(_NOISE, name):
        return 0.0
    if isinstance(value, list | tuple) and value:
        return _listed(name, list(value), depths, keeps_widths)
    if type(value) is not int or (keeps_widths and re.fullmatch(_WIDTHS, name) and not _is_free(name)):
        return value
    return min(value, next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value))


def _is_large_token(value: Any) -> bool:
    return any(
        type(item) is int and item >= VOCABULARY for item in (value if type(value) is list else [value])
    )


def _is_free(name: str) -> bool:
    """No other width depends on it."""
    return bool(re.search("vocab|intermediate|ffn", name))


def _listed(name: str, values: list[Any], depths: set[int], keeps_widths: bool) -> list[Any]:
    if re.search("depths?$|block_(repeats|sizes)|num_blocks", name) and all(
        type(value) is int for value in values
    ):
        return [min(value, 1) for value in values]
    if (
        len(values) in depths
        and len(values) > LAYERS
        and not re.search("sizes|dims|heads|strides|ratios", name)
    ):
        # One entry for each layer. Two kinds of layer are kept, if there are two.
        return [values[0], next((value for value in values if value != values[0]), values[0])]
    if not keeps_widths and all(type(value) is int for value in values):
        if re.fullmatch(r"(hidden|embed|neck_hidden)_(sizes|dims?)", name):
            return [min(value, 16 * 2**index) for index, value in enumerate(values)]
        if re.fullmatch(r".*heads", name):
            return [min(value, 2) for value in values]
    return values
