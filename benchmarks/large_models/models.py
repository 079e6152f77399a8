"""The entrypoint of every job here: a published architecture, unmodified, with random weights and tokens."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from autostage.runtime import Training

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8}
_QWEN3_30B = {
    **{"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8},
}


def _llama(layers: int, width: int, inner: int, heads: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return _LLAMA_3 | sizes | {"num_attention_heads": heads}


CONFIGS = {
    "llama-3-8b": (LlamaConfig, _llama(32, 4096, 14336, 32)),
    "llama-3-70b": (LlamaConfig, _llama(80, 8192, 28672, 64)),
    "qwen3-30b-a3b": (Qwen3MoeConfig, _QWEN3_30B),
}


def job(model: str, length: int, lora_rank: int = 0, **changes: object) -> Training:
    """`changes` are to the model's config. Under LoRA the frozen weights are in bf16, as published."""
    kind, sizes = CONFIGS[model]
    config = kind(**sizes | {"max_position_embeddings": 131072, "use_cache": False} | changes)

    def build() -> torch.nn.Module:
        if not lora_rank:
            return AutoModelForCausalLM.from_config(config)
        import peft

        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(base, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))

    def optimizer(named: list[tuple[str, torch.nn.Parameter]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(named, lr=3e-4)

    tokens = torch.arange(length) % 32000
    return Training(build, [{"input_ids": tokens, "labels": tokens}] * 4096, optimizer)
