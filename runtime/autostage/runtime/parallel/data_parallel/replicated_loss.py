"""DDP around the user's module, also where its backward pass is not as DDP expects.

DDP exchanges a bucket as soon as each of its weights has had one gradient, and takes a weight that the loss's
autograd graph does not show for unused. A reentrant checkpoint runs a backward pass inside the backward pass,
which breaks both rules. Such a pass runs without DDP, and an empty one follows that DDP does see. Its
exchanges are the same, so each replica may choose for itself.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from autostage.runtime.data.batch import Batch
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.model.masked_means import MeanTerms
from autostage.runtime.parallel.data_parallel.module_loss import ModuleLoss
from autostage.runtime.parallel.grad_sync.ddp import ReplicatedModule
from autostage.runtime.parallel.grad_sync.exchange import GradSync


class _TouchWeight(torch.autograd.Function):
    """A zero through which the backward pass reaches a weight without giving it a gradient."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        return None


class _CallableModule(nn.Module):
    """Holds the root's weights for DDP, and runs whatever function it is given as its forward pass."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root

    def forward(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        return run()


class ReplicatedLoss(ReplicatedModule):
    """DDP around `ModuleLoss`. It delays the all-reduce to the step's end where DDP's rules are broken."""

    def __init__(
        self,
        root: ModuleLoss,
        parallel: ParallelContext,
        grad_sync: GradSync,
        may_leave_weights_unused: bool,
        ignored: Collection[torch.Tensor],
    ) -> None:
        """DDP does not exchange the gradients of the `ignored` weights; the caller must."""
        super().__init__(_CallableModule(root), parallel, grad_sync, may_leave_weights_unused, ignored)
        self._exchanges_late = self._owes_exchange = False
        self._gradient_counts: Counter[torch.Tensor] = Counter()
        """How many gradients each weight got in the examined pass, in order of arrival."""
        self._in_graph: set[torch.Tensor] = set()
        self._examination = ExitStack()

    def forward(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return self.module.root(batch, terms)
        return super().forward(partial(self._forward, batch, terms))

    def end_step(self) -> None:
        """Runs the delayed all-reduce, if there is one, through an empty backward pass."""
        if not self._owes_exchange:
            return
        self._examination.close()
        hidden = self.find_unused_parameters and not self._in_graph >= self._gradient_counts.keys()
        self._exchanges_late |= hidden or any(count > 1 for count in self._gradient_counts.values())
        # DDP makes its later buckets in the order of this pass, and autograd takes the newest node first.
        order = list(dict.fromkeys([*self._gradient_counts, *reversed(self.exchanged)]))[::-1]
        self._gradient_counts.clear()
        self._owes_exchange, self.require_backward_grad_sync = False, True
        super().forward(
            lambda: torch.stack([_TouchWeight.apply(weight) for weight in order]).sum()
        ).backward()

    def _forward(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor:
        root = self.module.root
        if not self.require_backward_grad_sync or (root.traced and not self.find_unused_parameters):
            return root(batch, terms)
        with _reentrant_checkpoints() as checkpoints:
            loss = root(batch, terms)
        is_late = self._exchanges_late or (self.find_unused_parameters and bool(checkpoints))
        if is_late or (self.steps == 1 and self._examine(loss)):
            self._owes_exchange, self.require_backward_grad_sync = True, False
            self.accumulate_in_buckets()
        elif self.find_unused_parameters:
            # DDP starts its exchange at the first weight that is reached, and the loss may reach none.
            loss = loss + _TouchWeight.apply(self.exchanged[0])
        return loss

    def _examine(self, loss: torch.Tensor) -> bool:
        """Returns whether the backward pass will run Python functions. If so, its gradients are counted."""
        nodes, pending = set[Any](), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [source for source, _ in node.next_functions]
        if not any(isinstance(node, BackwardCFunction) for node in nodes):
            return False
        self._in_graph = {node.variable for node in nodes if hasattr(node, "variable")}
        for weight in self.exchanged:
            self._examination.enter_context(weight.register_post_accumulate_grad_hook(self._count))
        return True

    def _count(self, weight: torch.Tensor) -> None:
        self._gradient_counts[weight] += 1


@contextmanager
def _reentrant_checkpoints() -> Iterator[list[None]]:
    """Yields a list that gets an item for each reentrant checkpoint that runs.

    A model without a graph may have them in some passes only.
    """
    ran: list[None] = []
    forward = CheckpointFunction.forward

    def noted(*args: Any) -> Any:
        ran.append(None)
        return forward(*args)

    with patch.object(CheckpointFunction, "forward", staticmethod(noted)):
        yield ran
