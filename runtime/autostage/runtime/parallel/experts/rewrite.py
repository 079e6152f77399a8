"""Rewrites a program's fused experts to send each token to the rank that holds its expert."""

from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.fusion.experts_weights import divisible_experts
from autostage.runtime.capture.kernels.experts import routed_experts
from autostage.runtime.cuda.communicators import connect_all_pairs
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.experts.all_to_all import AllToAllDispatcher


class ExpertParallel:
    """A `Rewrite` for weights of which a rank has only its own experts' rows."""

    def __init__(self, dataflow: Dataflow, parallel: ParallelContext) -> None:
        program = dataflow.program
        self._mixtures = divisible_experts(program)
        group = parallel.gradient_subgroup(parallel.plan.expert)
        connect_all_pairs(group, parallel.device)
        self._dispatcher = AllToAllDispatcher(group, parallel.clock)
        self.weights = {program.state[weight] for weights in self._mixtures.values() for weight in weights}
        """The names of those weights."""

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        def experts_of_all_ranks(*args: Any) -> torch.Tensor:
            return routed_experts(*args, dispatcher=self._dispatcher)  # type: ignore[misc]

        if op in self._mixtures:
            copied.target = experts_of_all_ranks
        return copied
