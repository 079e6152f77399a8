"""Gives BatchNorm the running statistics that one process would have after a step's groups in their order."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.division.exchange.collectives import ReplicaGroup

COUNTER = "num_batches_tracked"
_STATISTICS = ("running_mean", "running_var")


def tracking_norms(model: nn.Module) -> dict[str, nn.Module]:
    """torch's BatchNorm layers that update their statistics, by the prefix of their buffers' names."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return {
        f"{path}.".lstrip("."): module
        for path, module in model.named_modules()
        if isinstance(module, kinds) and module.training and module.track_running_stats
    }


def statistics_of(model: nn.Module) -> set[str]:
    return {prefix + name for prefix in tracking_norms(model) for name in (*_STATISTICS, COUNTER)}


def needs_chaining(model: nn.Module, settings: TrainingSettings, plan: Plan) -> bool:
    """Whether groups that update running statistics are spread over replicas."""
    return bool(settings.micro_batch_size) and plan.replicas > 1 and bool(statistics_of(model))


class RunningStatistics:
    """Combines the replicas' BatchNorm statistics after a step, as if their passes had run in order.

    Each update is `old * decay + new`, so the replicas' runs of updates can be chained afterwards.
    """

    def __init__(
        self, model: nn.Module, held: Mapping[str, torch.Tensor], replicas: ReplicaGroup, calls: Counter[str]
    ) -> None:
        """`calls` counts each statistic's updates in a step, for a stage that may not hold the counter."""
        self._norms, self._replicas, self._calls = tracking_norms(model), replicas, calls
        self._held = {name: held[name] for name in sorted(statistics_of(model)) if name in held}

    @contextmanager
    def step(self) -> Iterator[None]:
        before = {name: tensor.to(torch.float64, copy=True) for name, tensor in self._held.items()}
        yield
        if not before:
            return
        own = torch.cat([tensor.double().reshape(-1) for tensor in self._held.values()])
        columns = self._replicas.stacked(own).split([tensor.numel() for tensor in before.values()], 1)
        after = dict(zip(before, columns, strict=True))
        for prefix, norm in self._norms.items():
            counter, calls = prefix + COUNTER, None
            if counter in before:
                calls = after[counter] - before[counter]
                self._held[counter].copy_(before[counter] + calls.sum())
            for name in before.keys() & {prefix + statistic for statistic in _STATISTICS}:
                updates = torch.full_like(after[name], self._calls[name]) if calls is None else calls
                if norm.momentum is None:
                    chained = _cumulative(before[name], after[name], before[counter], updates)
                else:
                    chained = _exponential(before[name], after[name], (1 - norm.momentum) ** updates)  # type: ignore[operator]
                self._held[name].data.copy_(chained)


def _exponential(start: torch.Tensor, ends: torch.Tensor, decays: torch.Tensor) -> torch.Tensor:
    later = torch.cat([decays.flip(0).cumprod(0).flip(0), torch.ones_like(decays[:1])])
    return later[0] * start + (later[1:] * (ends - decays * start)).sum(0)


def _cumulative(
    start: torch.Tensor, ends: torch.Tensor, seen: torch.Tensor, calls: torch.Tensor
) -> torch.Tensor:
    total = seen + calls.sum(0)
    added = (ends * (seen + calls) - start * seen).sum(0)
    return torch.where(total > 0, (start * seen + added) / total, start)
