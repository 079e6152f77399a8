"""The forms in which ops read a sharded stage's weights. Each has memory only while it is needed.

Autograd keeps the tensors that a forward pass read. So they stay the same objects, and it is their storage
that shrinks to nothing, and is filled again for the backward pass.
"""

import torch

from autostage.runtime.parallel.chunks.weight_copies import rounded_copy
from autostage.runtime.parallel.sharding.shards import ShardedWeight


class GatheredWeight:
    """The whole of a sharded weight. Its gradient accumulates in the dtype of the shard."""

    def __init__(self, shard: ShardedWeight, dtype: torch.dtype, is_trained: bool) -> None:
        self.shard, self.dtype = shard, dtype
        self._padded = torch.empty(
            shard.padded_numel * shard.ranks, dtype=dtype, device=shard.parameter.device
        )
        # Through .data it has a version of its own, so autograd does not take a gather for a change.
        self.tensor = self._padded[: shard.shape.numel()].view(shard.shape).data
        if is_trained:
            self.tensor.requires_grad_().grad_dtype = shard.parameter.dtype
        self.free()

    def allocate(self) -> torch.Tensor:
        """Returns its new memory, flat and with the shards' padding."""
        self._padded.untyped_storage().resize_(self._padded.nbytes)
        return self._padded

    def free(self) -> None:
        self._padded.untyped_storage().resize_(0)

    def take_gradient(self) -> torch.Tensor:
        gradient, self.tensor.grad = self.tensor.grad, None
        if gradient is None:
            return self._padded.new_zeros(self.shard.shape, dtype=self.shard.parameter.dtype)
        return gradient.to_dense().resolve_conj()


class RoundedWeight:
    """The bf16 copy of a weight that is not sharded, or that other ops need in its own dtype."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source
        self._copy: torch.Tensor | None = None

    def fill(self) -> torch.Tensor:
        if self._copy is None:
            with torch.enable_grad():  # The pass that comes first may be without gradients.
                self._copy = rounded_copy(self._source, torch.empty_like(self._source, dtype=torch.bfloat16))
        elif not (storage := self._copy.untyped_storage()).nbytes():
            storage.resize_(self._copy.nbytes)
            self._copy.data.copy_(self._source.detach())
        return self._copy

    def free(self) -> None:
        if self._copy is not None:
            self._copy.untyped_storage().resize_(0)
