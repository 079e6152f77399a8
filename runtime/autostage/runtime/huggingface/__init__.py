"""The built-in entrypoints, which fine-tune a Hugging Face language model from a manifest alone."""

from autostage.runtime.huggingface.language_modeling import causal_lm
from autostage.runtime.huggingface.preference import dpo
from autostage.runtime.huggingface.supervised import sft

__all__ = ["causal_lm", "dpo", "sft"]
