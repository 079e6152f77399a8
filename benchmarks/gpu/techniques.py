"""The techniques that one card can show, each as a job beside the same job without it."""

from typing import Any, NamedTuple

from benchmarks.gpu.cases import GB, Case, widths


class Variant(NamedTuple):
    """One way to train the model, and the variant that it is compared with."""

    against: str | None
    fuse: bool = True
    pins: dict[str, Any] = {}
    compiled: bool = False


_UNFUSED, _FUSED = "unfused", "fused loss"
VARIANTS = {
    _UNFUSED: Variant(None, fuse=False),
    _FUSED: Variant(_UNFUSED),
    "recomputing elementwise ops": Variant(_FUSED, pins={"recompute": True, "recomputeOps": "elementwise"}),
    "recomputing all ops": Variant(_FUSED, pins={"recompute": True, "recomputeOps": "all"}),
    "offload": Variant(_FUSED, pins={"offload": True}),
    "compiling unasked": Variant(_FUSED, compiled=True),
}
_LLAMA = {"num_key_value_heads": 2, "use_cache": False, "tie_word_embeddings": True}
FULL_SIZE = Case(
    "LlamaForCausalLM", widths(6, 1024, 3584, 8, vocab_size=128256, **_LLAMA), 2048, 4, 0.22e9, 4 * GB
)
"""Llama 3's vocabulary, on a model small enough for all variants to stay on the card."""
SMALL = Case("LlamaForCausalLM", widths(2, 32, 64, 4, vocab_size=999, **_LLAMA), 16, 4)
