"""The rewrites that give a rank its part of each op, under all of a plan's degrees together."""

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.experts.rewrite import ExpertParallel
from autostage.runtime.parallel.tensor.rewrite import TensorParallel


class ModelParallel:
    """How the ranks of a stage divide one program's ops and weights. Make it before the program's wiring."""

    def __init__(self, dataflow: Dataflow, parallel: ParallelContext) -> None:
        plan = parallel.plan
        tensor = TensorParallel(dataflow, parallel) if plan.tensor > 1 else None
        experts = ExpertParallel(dataflow, parallel) if plan.expert > 1 else None
        self.rewrites: list[Rewrite] = [rewrite for rewrite in (experts, tensor) if rewrite]
        self.splits = tensor.splits if tensor else {}
        """The weights that a tensor group divides."""
        self.expert_weights = experts.weights if experts else set()
        """The weights that an expert group divides."""
        self.inner_cuts = tensor.inner_cuts if tensor else set()
        """The cuts that the division makes illegal."""
