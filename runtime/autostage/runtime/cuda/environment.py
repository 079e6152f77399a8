"""The environment variables that configure CUDA and NCCL. It imports no torch, so the launcher can use it."""

import os

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_ALLOCATOR_VARIABLES = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",  # NCCL cannot register a segment that grows.
)


def set_defaults() -> None:
    """Sets the variables that the user has not set. Call it before torch is imported."""
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    # Some CUDA ops would otherwise be compiled with Triton on first use, which needs a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # Segments of fixed sizes fragment the memory that the plan counts on.
    if os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
