"""Small mixtures of experts from transformers."""

import torch
import transformers

from autostage.runtime import Training
from tests.runtime.jobs.zoo import VOCABULARY, padded_text, sgd

_SIZES = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"vocab_size": VOCABULARY, "num_experts_per_tok": 2, "initializer_range": 0.1, "use_cache": False},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 6},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24},
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
        **{"v_head_dim": 8, "first_k_dense_replace": 0, "num_key_value_heads": 4},
    },
}


def mixture(family="qwen3_moe", layers=2, stored="float32", lora=None, evaluated=False, settings=None):
    """`lora` is "attention", which freezes the experts, or "experts", which adapts them."""
    options = _SIZES | FAMILIES[family] | (settings or {})
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **options)

    def model():
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, stored))
        return _adapted(built, lora) if lora else built

    held_out = padded_text()[:9] if evaluated else None
    return Training(model, padded_text(), sgd, loss=_loss, eval_dataset=held_out)


def _loss(model, batch):
    return model(**batch).loss


def _adapted(model, part):
    from peft import LoraConfig, inject_adapter_in_model

    stacked = ["experts.gate_up_proj", "experts.down_proj"] if part == "experts" else None
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacked, init_lora_weights=False)
    return inject_adapter_in_model(config, model)
