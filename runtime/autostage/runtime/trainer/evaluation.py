"""One pass over the evaluation set."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.capture.formulas import PassValues
from autostage.runtime.cuda.host_only import on_host
from autostage.runtime.data.layout import BatchLayout, infer_layout
from autostage.runtime.data.samples import SampleStream, evaluation_samples
from autostage.runtime.data.single_process import as_one_process
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.loader.dispatcher import BatchDispatcher
from autostage.runtime.loader.loader import evaluation_batches, shared_evaluation_batches
from autostage.runtime.model.named_values import numbers_of_result
from autostage.runtime.parallel.engine import Engine
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.seeding import seed_device, stable_hash

_PADDING = -100


def evaluate(
    engine: Engine,
    training: Training,
    settings: TrainingSettings,
    parallel: ParallelContext,
    reader: BatchDispatcher | None,
    tick: Callable[[], None],
) -> dict[str, float]:
    """Returns the mean loss under "loss", and the loss's other values, on every rank."""
    plan, batches = parallel.plan, None
    seed_device(stable_hash(settings.seed, "evaluation", parallel.stage, parallel.replica), parallel.device)
    engine.local.copy_buffers_from_first_replica()
    if parallel.stage == 0:
        samples = evaluation_samples(training, settings)
        size = plan.evaluation_batch_size or plan.micro_batch_size
        layout = _sliceable_layout(samples)
        if reader:
            batches = shared_evaluation_batches(reader, samples, layout, size, plan.replicas)
        else:
            batches = evaluation_batches(samples, layout, size, parallel.replica, plan.replicas)
    total, weights, log = 0.0, 0.0, engine.evaluation_log
    log.clear()
    for loss, weight in engine.evaluate(batches):
        total, weights = total + (loss * weight if weight else 0.0), weights + weight
        tick()
    sums = torch.tensor([total, weights, log.has_values], dtype=torch.float64)
    if plan.devices > 1:
        dist.all_reduce(sums, group=parallel.host_group)
    total, weights, has_values = sums.tolist()
    values = [dict[str, float]()]
    if has_values or training.compute_metrics:
        passes = log.gather()
        if parallel.rank == 0:
            values = [log.finish(passes) | _computed_metrics(training, passes)]
        if plan.devices > 1:
            dist.broadcast_object_list(values, group=parallel.host_group, group_src=0)
    return {"loss": total / weights if weights else math.nan, **values[0]}


def _computed_metrics(training: Training, passes: list[PassValues]) -> dict[str, float]:
    if training.compute_metrics is None:
        return {}
    names = [name for name in passes[0].rows if all(name in each.rows for each in passes)] if passes else []
    outputs = {name: _joined(name, [each.rows.pop(name) for each in passes]) for name in names}
    with blame_user("Training.compute_metrics"), as_one_process(), on_host():
        result = training.compute_metrics(outputs)
    if not isinstance(result, Mapping):
        raise UserError(
            f"Training.compute_metrics must return a dict of numbers, not {type(result).__name__}",
            "InvalidEntrypoint",
        )
    numbers = numbers_of_result(result, None, "Training.compute_metrics")
    return {name: float(n.detach() if isinstance(n, torch.Tensor) else n) for name, n in numbers.items()}


def _joined(name: str, parts: list[np.ndarray]) -> torch.Tensor:
    """Joins the batches' rows. Those that are shorter than the longest are padded at the end."""
    if len({part.ndim for part in parts}) > 1:
        raise UserError(
            f"the loss's {name!r} has more dimensions in some evaluation batches than in others, so "
            "Training.compute_metrics cannot get it; give squeeze() a dimension",
            "InvalidLoss",
        )
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return torch.from_numpy(np.concatenate(parts))
    is_mask = parts[0].dtype == np.bool_
    dtype = np.bool_ if is_mask else np.promote_types(parts[0].dtype, np.int8)
    shape = sum(map(len, parts)), *map(max, zip(*shapes, strict=True))
    joined, start = np.full(shape, False if is_mask else _PADDING, dtype), 0
    for part in parts:
        joined[start:][tuple(map(slice, part.shape))] = part
        start += len(part)
    return torch.from_numpy(joined)


@lru_cache(maxsize=1)
def _sliceable_layout(samples: SampleStream) -> BatchLayout | None:
    layout = infer_layout(samples) if samples.collate_fn is not None else None
    return layout if layout and layout.sliceable else None
