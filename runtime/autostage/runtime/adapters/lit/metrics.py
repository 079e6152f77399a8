"""Takes a module's torchmetrics out of its passes, since each rank would have another state."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.torch_private import FakeTensor

MetricCall = Callable[..., Any]
"""(a metric's path, the method's name, its arguments)"""


def is_metric(value: Any) -> bool:
    return "torchmetrics" in sys.modules and isinstance(value, sys.modules["torchmetrics"].Metric)


def outer_metrics(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the metrics that are no part of another, with their paths."""
    found: list[str] = []
    for path, part in module.named_modules():
        if is_metric(part) and not path.startswith(tuple(found)):
            if next(part.parameters(), None) is not None:
                raise refused(f"the metric {path}, which has weights,", "compute it when the job has ended")
            found.append(f"{path}.")
            yield path, part


def divert_metrics(module: nn.Module, call: MetricCall) -> None:
    for path, metric in outer_metrics(module):
        vars(metric).update(
            {name: partial(call, path, name) for name in ("forward", "update", "compute", "reset")}
        )
    for part in module.modules():
        if hasattr(part, "_enable_compute_groups"):  # A MetricCollection would compare its metrics' states.
            part._enable_compute_groups = part._groups_checked = False  # type: ignore[assignment]
            part._groups = {index: [name] for index, name in enumerate(part._modules)}  # type: ignore[assignment]


def alone(metric: nn.Module) -> None:
    """Stops a metric from waiting for other processes."""
    for part in filter(is_metric, metric.modules()):
        vars(part).update(sync_on_compute=False, _to_sync=False, dist_sync_on_step=False)


def value_on_batch(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Returns what `metric(*args, **kwargs)` does, as one op of a graph."""

    def compute(*values: Any) -> torch.Tensor:
        own = copy.deepcopy(metric).to(next(v.device for v in values if isinstance(v, torch.Tensor)))
        result = own(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        if not isinstance(result, torch.Tensor) or result.numel() != 1:
            raise refused(
                f"using a batch's {type(metric).__name__}, which is not one number,",
                "call its update method, and compute it in on_validation_epoch_end",
            )
        return result.float().reshape(())

    return _MetricValue.apply(compute, *args, *kwargs.values())


class _MetricValue(torch.autograd.Function):
    """The tracer does not look inside, where metrics branch on their inputs' values."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., torch.Tensor], *values: Any) -> torch.Tensor:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        ctx.compute, ctx.others = compute, [None if isinstance(v, torch.Tensor) else v for v in values]
        ctx.places = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*tensors)
        if any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors):
            return tensors[0].new_empty((), dtype=torch.float32)
        return compute(*values).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        """For a metric that is also a part of the loss."""
        values, needed = list(ctx.others), ctx.needs_input_grad[1:]
        for index, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            values[index] = tensor.detach().requires_grad_(needed[index])
        wanted = [value for value, is_needed in zip(values, needed, strict=True) if is_needed]
        found = iter(map(torch.zeros_like, wanted))
        if not isinstance(gradients[0], FakeTensor) and not gradients[0].is_meta:
            with torch.enable_grad():
                if (result := ctx.compute(*values)).requires_grad:
                    found = iter(torch.autograd.grad(result, wanted, gradients[0], materialize_grads=True))
        return None, *(next(found) if is_needed else None for is_needed in needed)
