"""Makes the passes of a traced program over the parts of a batch add up to one pass over all of it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import kind, training_norms
from autostage.runtime.division.exchange.batch_norm import replacing_batch_norm, synced_batch_norm
from autostage.runtime.division.exchange.collectives import ReplicaGroup
from autostage.runtime.division.exchange.rewrite import WholeBatchRewrite, scaling, syncing
from autostage.runtime.division.exchange.running_statistics import RunningStatistics, needs_chaining
from autostage.runtime.division.proof.propagation import propagate
from autostage.runtime.parallel.chunks.fragments import Rewrite
from autostage.runtime.parallel.engine import EngineSetup


class ProgramDivision:
    """Corrects for micro-batches and replicas by graph rewrites. `BatchDivision` does so for a module."""

    def __init__(
        self, setup: EngineSetup, model: nn.Module, dataflow: Dataflow, held: Mapping[str, torch.Tensor]
    ) -> None:
        """It may change the program's sizes, so it must be made before any `Fragment`."""
        parallel, program = setup.parallel, dataflow.program
        plan, division = parallel.plan, parallel.plan.division
        parts, norms = plan.replicas * plan.microbatches, training_norms(program)
        chains = needs_chaining(model, setup.spec.training, plan)
        replicas = ReplicaGroup(parallel) if division.exchanges or chains else None
        self.rewrites: list[Rewrite] = []
        self._factors: dict[int, float] = {}
        """What the rewrites multiply terms of the named values by."""
        terms = list(enumerate(program.values.terms))
        if division.rewritten:
            flow = propagate(Dataflow(program.original or program), setup.layout.batch_dimensions)
            self.rewrites.append(WholeBatchRewrite(dataflow, flow, plan.micro_batch_size, parts, replicas))
            norms = flow.norms
            sums = ((at, op.args[0] if kind(op) == "div" else op) for at, op in terms)
            self._factors = {at: parts for at, op in sums if op in flow.sums}
        elif division.power:
            self.rewrites.append(scaling(program.loss, parts**division.power))
            self._factors = {at: parts**division.power for at, op in terms if op is program.loss}
        if replicas and division.syncs_norms:
            self.rewrites.append(syncing(norms, replicas))
        # A BatchNorm may be inside the user's own code, which the graph calls as one op.
        self._syncing = replicas if division.syncs_norms and not division.rewritten else None
        self._statistics = None
        if replicas and chains:
            read = (program.state.get(node, "") for op in norms for node in op.all_input_nodes)
            calls = Counter([*read] * plan.microbatches)
            self._statistics = RunningStatistics(model, held, replicas, calls)

    def unscaled(self, terms: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns a pass's terms of the named values as the user's code would have computed them."""
        scaled = {at: factor for at, factor in self._factors.items() if at in terms}
        return terms | {at: (terms[at].double() / by).to(terms[at].dtype) for at, by in scaled.items()}

    def step(self) -> AbstractContextManager[None]:
        if self._syncing:
            return replacing_batch_norm(partial(synced_batch_norm, self._syncing))
        return self._statistics.step() if self._statistics else nullcontext()
