"""The models that are compared, and the batch that each gets on a card."""

from typing import Any, NamedTuple

GB = 10**9
STATE_BYTES_PER_PARAMETER = 18
"""A weight, its bf16 copy, its gradient and AdamW's two moments."""


class Case(NamedTuple):
    """One model of the comparison, with the size of its samples and its largest batch."""

    architecture: str
    """A class of transformers."""
    config: dict[str, Any]
    length: int
    """Tokens in a sample, or pixels along an image's side."""
    largest_batch: int
    parameters: float = 0
    sample_bytes: float = 0
    """Roughly what one sample's activations take in the hand-written loop."""

    def memory_bytes(self, batch: int) -> float:
        return self.parameters * STATE_BYTES_PER_PARAMETER + batch * self.sample_bytes

    def batch_within(self, memory_bytes: float) -> int:
        batch = self.largest_batch
        while batch > 1 and self.memory_bytes(batch) > memory_bytes:
            batch //= 2
        return batch


def widths(layers: int, width: int, inner: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return {"num_hidden_layers": layers, **sizes, **others}


_LLAMA, _VIT, _RESNET = "LlamaForCausalLM", "ViTForImageClassification", "ResNetForImageClassification"
FULL_SIZE = {
    "llama": Case(
        _LLAMA, widths(22, 2048, 5632, 32, num_key_value_heads=4, use_cache=False), 1024, 4, 1.1e9, 2.6 * GB
    ),
    "vit": Case(_VIT, widths(12, 768, 3072, 12, num_labels=1000), 224, 128, 87e6, 0.075 * GB),
    "resnet": Case(_RESNET, {"num_labels": 1000}, 224, 128, 26e6, 0.05 * GB),
}
"""Llama at 1.1B parameters, ViT-B/16 and ResNet-50."""
SMALL = {
    "llama": Case(_LLAMA, widths(2, 32, 64, 4, num_key_value_heads=2, use_cache=False, vocab_size=99), 16, 4),
    "vit": Case(_VIT, widths(2, 32, 64, 4, num_labels=10, image_size=32), 32, 4),
    "resnet": Case(
        _RESNET, {"num_labels": 10, "embedding_size": 8, "hidden_sizes": [16], "depths": [2]}, 32, 4
    ),
}
