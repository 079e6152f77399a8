"""Runs an embedding or a fused head on one rank's run of the vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, fx

from autostage.runtime.capture.analysis.tensor_blocks import ShardedDim, TensorParallelBlock
from autostage.runtime.capture.analysis.vocabulary import EMBEDDING, class_dimensions
from autostage.runtime.capture.kernels.head_loss import VocabularyShard, head_loss, require_classes
from autostage.runtime.capture.program import Program, arguments
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.timing.clock import Activity


def vocabulary_splits(program: Program, blocks: Sequence[TensorParallelBlock]) -> dict[str, ShardedDim]:
    """Returns the weights that the blocks divide by class, by name."""
    return {program.state[w]: split for b in blocks if not b.values for w, split in b.weights.items()}


def with_vocabulary(
    program: Program, blocks: Sequence[TensorParallelBlock], splits: Mapping[str, ShardedDim]
) -> list[TensorParallelBlock]:
    """Returns the blocks with another program's `vocabulary_splits`. An evaluation may read whole logits."""
    weights = {node: splits[name] for node, name in program.state.items() if name in splits}
    return [
        *(block for block in blocks if block.values),
        *[TensorParallelBlock(weights=weights)] * bool(weights),
    ]


class VocabularyParallel:
    """Gives an embedding its rank's term of each row, and has heads exchange a few numbers for each token."""

    def __init__(self, parallel: ParallelContext, divided: Mapping[fx.Node, ShardedDim]) -> None:
        self._parallel, self._divided = parallel, divided

    def divides(self, op: fx.Node) -> bool:
        dims = class_dimensions(op)
        return bool(dims) and all(self._divided.get(weight) == ShardedDim(d) for weight, d in dims.items())

    def localise(self, op: fx.Node, copied: fx.Node) -> None:
        """The caller adds up the ranks' embeddings, and their gradients of a head's input."""
        shard = VocabularyShard(self._parallel.tensor_rank, self._parallel.dims.tensor, self._gathered)

        def own_embedding(weight: Tensor, indices: Tensor, padding: int) -> Tensor:
            width = len(weight)
            require_classes(indices, width * shard.ranks)
            rows, padding = indices - shard.rank * width, padding - shard.rank * width
            own = rows.clamp(0, width - 1)
            looked_up = F.embedding(own, weight, padding if 0 <= padding < width else None)
            return looked_up.masked_fill_((own != rows).unsqueeze(-1), 0)

        def own_head_loss(*args: Any) -> Tensor:
            return head_loss(*args, shard=shard)  # type: ignore[misc]

        if op.target is EMBEDDING:
            given = arguments(copied)
            copied.args, copied.kwargs = (given["weight"], given["indices"], given["padding_idx"]), {}
        copied.target = own_embedding if op.target is EMBEDDING else own_head_loss

    def _gathered(self, own: Tensor) -> Tensor:
        parallel = self._parallel
        each = own.new_empty(parallel.dims.tensor, *own.shape)
        with parallel.clock.doing(Activity.COMMUNICATION):
            dist.all_gather(list(each.unbind()), own, group=parallel.tensor_group)
        return each
