"""RMSNorm through torch's own kernel, which on a GPU reads its input once and keeps nothing else as large."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from autostage.runtime.capture.fused_op import FusedTraits, fused
from autostage.runtime.capture.kernels.autocast import without_autocast


@fused(FusedTraits(across={"input": (-1,)}, result_dtype="dtype", compiles=True))
def scaled_rms_norm(
    input: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    """Normalises the last dimension, and multiplies it by `offset + weight`."""
    return normalised_by(F.rms_norm, input, weight, eps, offset, dtype)


def normalised_by(
    kernel: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> Tensor:
    """CUDA's kernel takes an input and a weight of one dtype only, and autocast would make that fp32."""
    common = kernel_dtype(input.dtype, offset, dtype)
    if weight is not None:
        weight = weight.to(common) + offset if offset else weight.to(common)
    with without_autocast(input):
        return kernel(input.to(common), [input.shape[-1]], weight, eps).to(dtype)


def kernel_dtype(given: torch.dtype, offset: float, result: torch.dtype) -> torch.dtype:
    """The kernel computes in fp32 whatever it reads. In 16 bits, an offset would swallow a small weight."""
    if given == result and not offset:
        return given
    return torch.float64 if torch.float64 in (given, result) else torch.float32
