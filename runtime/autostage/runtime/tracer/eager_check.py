"""A forward pass on real tensors, for a model that failed under the tracer."""

import re

from torch import nn

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.export.exporter import checked_loss, gpu_calls, host_autocast
from autostage.runtime.cuda.host_only import HostOnlyMode
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user

_LARGEST_BYTES = 2**29
_GPU_WORDS = re.compile(r"cuda|nvidia|triton|driver", re.IGNORECASE)
"""In the error of a pass that may only lack a real GPU."""


def is_small(model: nn.Module) -> bool:
    return sum(parameter.nbytes for parameter in model.parameters()) <= _LARGEST_BYTES


def check_forward(training: Training, spec: JobSpec, model: nn.Module, layout: BatchLayout) -> None:
    """Tells a bug in the user's forward pass, which should stop the job here, from a limit of the tracer."""
    batch = layout.example(spec.training.micro_batch_size or 2)
    try:
        with (
            blame_user("the forward pass"),
            host_autocast(spec.training.precision, spec.devices.type),
            gpu_calls(spec.devices.type, HostOnlyMode(tensors_claim_gpu=False)),
        ):
            checked_loss(training.compute_loss(model, batch.rebuild()))
    except UserError as error:
        if spec.devices.type == "cpu" or not _GPU_WORDS.search(str(error.__cause__)):
            raise
