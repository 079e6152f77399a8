"""The rewrites that give a rank its part of each op, under all of a plan's degrees together."""

from collections.abc import Mapping, Sequence

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.tensor_blocks import TensorParallelBlock, find_tensor_blocks
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.proof.propagation import propagate
from autostage.runtime.division.tokens.flow import TokenFlow, divide_between_blocks, follow_tokens
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.context.rewrite import ContextAttention
from autostage.runtime.parallel.experts.rewrite import ExpertParallel
from autostage.runtime.parallel.tensor.rewrite import TensorParallel
from autostage.runtime.parallel.tensor.sequence import SequenceEnds, sum_gradients
from autostage.runtime.parallel.tensor.vocabulary import vocabulary_splits, with_vocabulary
from autostage.runtime.parallel.tokens.layout import TokenLayout
from autostage.runtime.parallel.tokens.random_ops import OwnRandomNumbers
from autostage.runtime.parallel.tokens.rewrite import OwnTokens


class ModelParallel:
    """How the ranks of a stage divide one program's ops and weights. Make it before the program's wiring."""

    def __init__(
        self, dataflow: Dataflow, parallel: ParallelContext, trained: "ModelParallel | None" = None
    ) -> None:
        """An evaluation's program is given the training's division."""
        plan, program, self._parallel = parallel.plan, dataflow.program, parallel
        # Of two overlapping blocks the first wins, so they are found in the traced order.
        blocks = find_tensor_blocks(program.original or program) if plan.tensor > 1 else []
        self._vocabulary = vocabulary_splits(program, blocks)
        if trained:
            blocks = with_vocabulary(program, blocks, trained._vocabulary)
        flow, layout, sequence, tokens, attention = TokenFlow(), None, None, None, None
        if plan.context > 1 or plan.sequence:
            flow = _token_flow(
                dataflow, blocks, plan.sequence, is_coupled=not trained and plan.division.rewritten
            )
            layout = TokenLayout(program, flow, parallel)
            sequence = SequenceEnds(dataflow, layout, blocks) if plan.sequence else None
            shards = {node: split for block in blocks for node, split in block.values.items()}
            tokens = OwnTokens(dataflow, layout, shards, sequence.columns if sequence else {})
            attention = (
                ContextAttention(layout, plan.context_exchange, parallel.device) if plan.context > 1 else None
            )
        tensor = TensorParallel(dataflow, parallel, blocks, sequence) if plan.tensor > 1 else None
        experts = ExpertParallel(dataflow, parallel) if plan.expert > 1 else None
        by_context = set(flow.divided) if plan.context > 1 else set[fx.Node]()
        by_tensor = flow.in_sequence.union(*(block.values for block in blocks))
        random = OwnRandomNumbers(parallel, by_context, by_tensor) if by_context or by_tensor else None
        self.rewrites: list[Rewrite] = [each for each in (experts, tensor, tokens, attention, random) if each]
        self.splits = (tensor.splits if tensor else {}) | (trained._vocabulary if trained else {})
        """The weights that a tensor group divides."""
        self.expert_weights = experts.weights if experts else set()
        """The weights that an expert group divides."""
        self.inner_cuts = tensor.inner_cuts if tensor else set()
        """The cuts that the division makes illegal."""
        self._partial_weights = (
            sorted(program.state[node] for node in tokens.partial_weights) if tokens else []
        )

    def sum_gradients(self, held: Mapping[str, torch.Tensor]) -> None:
        """Completes, once a step, the gradients that each rank of a tensor group has for its own tokens."""
        weights = (held[name] for name in self._partial_weights if name in held)
        sum_gradients([weight for weight in weights if weight.grad is not None], self._parallel)


def _token_flow(
    dataflow: Dataflow, blocks: Sequence[TensorParallelBlock], in_sequence: bool, is_coupled: bool
) -> TokenFlow:
    """An op for which replicas exchange their samples gets all tokens of them."""
    program, coupled = dataflow.program, set[fx.Node]()
    if is_coupled:
        samples = propagate(Dataflow(program.original or program), program.sizes.batch_dimensions)
        coupled = samples.whole | samples.conversions.keys()
    flow = follow_tokens(dataflow, blocks, coupled)
    if in_sequence:
        divide_between_blocks(dataflow, flow, blocks)
    return flow
