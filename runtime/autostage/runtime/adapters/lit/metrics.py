"""Takes a module's torchmetrics out of its passes, since each rank would have another state."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.torch_private import FakeTensor, tree_leaves

_TENSOR = "<tensor>"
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


_computations: dict[str, Callable[..., torch.Tensor]] = {}


def value_on_batch(path: str, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Returns what `metric(*args, **kwargs)` does, as one op, which the runtime can run on a whole batch.

    The tracer could not look inside, where metrics branch on their inputs' values.
    """
    given = [*args, *kwargs.values()]
    template = [_TENSOR if isinstance(value, torch.Tensor) else value for value in given]
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(template)):
        raise refused(
            f"calling the metric {path} on nested tensors", "call its update method in a validation"
        )
    names, count = list(kwargs), len(args)

    def compute(tensors: list[torch.Tensor]) -> torch.Tensor:
        values = [tensors.pop(0) if value is _TENSOR else value for value in template]
        own = copy.deepcopy(metric).to(next(v.device for v in values if isinstance(v, torch.Tensor)))
        result = own(*values[:count], **dict(zip(names, values[count:], strict=True)))
        if not isinstance(result, torch.Tensor) or result.numel() != 1:
            raise refused(
                f"using a batch's {path}, which is not one number,",
                "call its update method, and compute it in on_validation_epoch_end",
            )
        return result.float().reshape(()).clone()

    _computations[key := repr((path, template, names))] = compute
    return _metric_value(key, [value for value in given if isinstance(value, torch.Tensor)])


@torch.library.custom_op("autostage::metric", mutates_args=())
def _metric_value(key: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return _computations[key](list(tensors))


@_metric_value.register_fake
def _like_value(key: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].new_empty((), dtype=torch.float32)


def _keep_inputs(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.key = inputs[0]
    ctx.save_for_backward(*inputs[1])


def _backward(ctx: Any, gradient: torch.Tensor) -> Any:
    """For a metric that is also a part of the loss."""
    tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in ctx.saved_tensors]
    if not isinstance(gradient, FakeTensor) and not gradient.is_meta:
        with torch.enable_grad():
            if (result := _computations[ctx.key](list(tensors))).requires_grad:
                result.backward(gradient)
    zeros = (torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in tensors)
    return None, [
        zero if tensor.grad is None else tensor.grad for tensor, zero in zip(tensors, zeros, strict=True)
    ]


_metric_value.register_autograd(_backward, setup_context=_keep_inputs)
