"""Rewrites a program's fused experts to send each token to the rank that holds its expert."""

from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.distributed.context import ParallelContext


class ExpertParallel:
    """A `Rewrite` for weights of which a rank has only its own experts' rows."""

    def __init__(self, dataflow: Dataflow, parallel: ParallelContext) -> None:
        self.weights: set[str] = set()
        """The names of those weights."""

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        return copied
