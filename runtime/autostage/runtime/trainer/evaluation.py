"""One pass over the evaluation set."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.distributed as dist

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.layout import BatchLayout, infer_layout
from autostage.runtime.data.samples import SampleStream, evaluation_samples
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.loader.dispatcher import BatchDispatcher
from autostage.runtime.loader.loader import evaluation_batches, shared_evaluation_batches
from autostage.runtime.parallel.engine import Engine
from autostage.runtime.training import Training
from autostage.runtime.user_code.seeding import seed_device, stable_hash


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
    total = weights = 0.0
    for loss, weight in engine.evaluate(batches):
        total, weights = total + (loss * weight if weight else 0.0), weights + weight
        tick()
    sums = torch.tensor([total, weights], dtype=torch.float64)
    if plan.devices > 1:
        dist.all_reduce(sums, group=parallel.host_group)
    total, weights = sums.tolist()
    return {"loss": total / weights if weights else math.nan}


@lru_cache(maxsize=1)
def _sliceable_layout(samples: SampleStream) -> BatchLayout | None:
    layout = infer_layout(samples) if samples.collate_fn is not None else None
    return layout if layout and layout.sliceable else None
