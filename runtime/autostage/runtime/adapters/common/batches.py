"""Facts about the batch that a script's loss is given."""

from typing import Any

import torch

from autostage.runtime.data.batch import Batch


def first_tensor(batch: Any) -> torch.Tensor:
    return next((tensor for tensor in Batch.of(batch).tensors if tensor.ndim), torch.empty(0))
