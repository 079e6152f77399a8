"""The suite's models: real architectures at their published sizes, trained with AdamW in bf16.

They were fixed before any result was seen. Changing one makes the figures incomparable.
"""

from typing import Any, NamedTuple

from autostage.api.resources.job import JobSpec


class Model(NamedTuple):
    """An architecture with its configuration and the size of its batch."""

    architecture: str
    """A class of transformers."""
    config: dict[str, Any]
    batch: int
    length: int
    """Tokens in a sample, or pixels along an image's side."""
    target_length: int | None = None

    def spec(self, devices: int) -> JobSpec:
        return JobSpec.model_validate(
            {
                "entrypoint": "train:job",
                "training": {"steps": 1, "globalBatchSize": self.batch, "precision": "bf16"},
                "devices": {"min": 1, "max": devices},
            }
        )


def _widths(layers: int, width: int, inner: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        **others,
    }


SUITE = {
    "gpt2-xl": Model("GPT2LMHeadModel", {"n_layer": 48, "n_embd": 1600, "n_head": 25}, 512, 1024),
    "llama-7b": Model("LlamaForCausalLM", _widths(32, 4096, 11008, 32), 256, 2048),
    "llama-13b": Model("LlamaForCausalLM", _widths(40, 5120, 13824, 40), 128, 2048),
    "qwen2-1.5b": Model(
        "Qwen2ForCausalLM",
        _widths(28, 1536, 8960, 12, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True),
        128,
        2048,
    ),
    # Mixtral-8x7B's 750 GB of training state fit few of the clusters, so these are TinyLlama's widths.
    "mixtral-8x1b": Model(
        "MixtralForCausalLM", _widths(22, 2048, 5632, 32, num_key_value_heads=4), 256, 2048
    ),
    "bert-large": Model("BertForMaskedLM", _widths(24, 1024, 4096, 16), 256, 512),
    "t5-3b": Model(
        "T5ForConditionalGeneration",
        {
            "num_layers": 24,
            "d_model": 1024,
            "d_ff": 16384,
            "d_kv": 128,
            "num_heads": 32,
            "decoder_start_token_id": 0,
        },
        128,
        512,
        target_length=128,
    ),
    "vit-huge": Model(
        "ViTForImageClassification", _widths(32, 1280, 5120, 16, patch_size=14, num_labels=1000), 1024, 224
    ),
    "resnet-152": Model(
        "ResNetForImageClassification", {"depths": [3, 8, 36, 3], "num_labels": 1000}, 1024, 224
    ),
}


def llama_70b(layers: int = 80) -> Model:
    """For timing the planner. It is not part of the suite."""
    config = _widths(layers, 8192, 28672, 64, num_key_value_heads=8, max_position_embeddings=4096)
    return Model("LlamaForCausalLM", config, 1024, 4096)
