"""Imported by the fork server, so that each rank of each test does not spend seconds on it."""

import gc

import fsspec  # noqa: F401
import peft  # noqa: F401
import torch
import transformers
from transformers import (  # noqa: F401
    BertForMaskedLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    ResNetForImageClassification,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

from autostage.runtime.compile import compiler
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness, shared_traces

transformers.logging.set_verbosity_error()

# A first trace also imports modules and fills sympy's caches. The commands' and the pods' tests start cold.
# With CUDA it could load the driver, which a forked child cannot use.
if not torch.backends.cuda.is_built():
    torch.set_num_threads(1)  # A pool of threads does not survive a fork either.
    _assignment = harness.job("language_models:language_model")
    trace(harness.training_of(_assignment), _assignment.spec)
    shared_traces.serve()
    compiler.BACKEND = "aot_eager"  # inductor's graphs, with no code built. Entrypoints may change it.

gc.collect()
gc.freeze()
