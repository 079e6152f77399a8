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


class _Reach(torch.autograd.Function):
    """A zero that leads the backward pass to a weight, and gives it no gradient."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        return None


class _Calling(nn.Module):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root

    def forward(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        return run()


class ReplicatedLoss(ReplicatedModule):
    def __init__(
        self,
        root: ModuleLoss,
        parallel: ParallelContext,
        grad_sync: GradSync,
        may_leave_weights_unused: bool,
        apart: Collection[torch.Tensor],
    ) -> None:
        """The weights that are `apart` are left to the caller."""
        super().__init__(_Calling(root), parallel, grad_sync, may_leave_weights_unused, apart)
        self._exchanges_late = self._owes_exchange = False
        self._arrivals: Counter[torch.Tensor] = Counter()
        """Of each weight's gradients in the pass that is examined, in their order."""
        self._shown: set[torch.Tensor] = set()
        self._examination = ExitStack()

    def forward(self, batch: Batch, terms: MeanTerms | None) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return self.module.root(batch, terms)
        return super().forward(partial(self._forward, batch, terms))

    def end_step(self) -> None:
        if not self._owes_exchange:
            return
        self._examination.close()
        hidden = self.find_unused_parameters and not self._shown >= self._arrivals.keys()
        self._exchanges_late |= hidden or any(count > 1 for count in self._arrivals.values())
        # DDP makes its later buckets in the order of this pass, and autograd takes the newest node first.
        order = list(dict.fromkeys([*self._arrivals, *reversed(self.exchanged)]))[::-1]
        self._arrivals.clear()
        self._owes_exchange, self.require_backward_grad_sync = False, True
        super().forward(lambda: torch.stack([_Reach.apply(weight) for weight in order]).sum()).backward()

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
        elif (
            self.find_unused_parameters
        ):  # DDP starts with the first weight that is reached, and none may be.
            loss = loss + _Reach.apply(self.exchanged[0])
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
        self._shown = {node.variable for node in nodes if hasattr(node, "variable")}
        for weight in self.exchanged:
            self._examination.enter_context(weight.register_post_accumulate_grad_hook(self._count))
        return True

    def _count(self, weight: torch.Tensor) -> None:
        self._arrivals[weight] += 1


@contextmanager
def _reentrant_checkpoints() -> Iterator[list[None]]:
    """Has an item for each one that ran. A model without a graph may have them in some passes only."""
    ran: list[None] = []
    forward = CheckpointFunction.forward

    def noted(*args: Any) -> Any:
        ran.append(None)
        return forward(*args)

    with patch.object(CheckpointFunction, "forward", staticmethod(noted)):
        yield ran
