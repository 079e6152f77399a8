"""Builds the user's optimizer and scheduler for one rank's parameters."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.api.errors import UserError
from autostage.api.job import JobSpec
from autostage.runtime.model.local_update import LocalUpdate
from autostage.runtime.training import Training
from autostage.runtime.user_code import blame_user

# These update each element from its own history, so a shard of a matrix is updated as the whole is.
_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD"}


def build_optimizer(
    training: Training, named: dict[str, nn.Parameter], own: Collection[str]
) -> torch.optim.Optimizer:
    """The factory sees every parameter, so groups and schedulers are the same on all ranks."""
    with blame_user("Training.optimizer"):
        optimizer = training.optimizer(list(named.items()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(
            f"Training.optimizer returned {type(optimizer).__name__}, not a torch.optim.Optimizer",
            "InvalidEntrypoint",
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError("L-BFGS evaluates the loss many times in a step, which is not supported")
    known, kept = {id(p) for p in named.values()}, {id(named[name]) for name in own}
    for group in optimizer.param_groups:
        if any(id(parameter) not in known for parameter in group["params"]):
            raise UserError(
                "Training.optimizer holds a parameter that it was not given; make every trained "
                "parameter a part of the model, and build the optimizer from its argument",
                "InvalidEntrypoint",
            )
        keep = [id(parameter) in kept for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [item for item, wanted in zip(group[key], keep, strict=True) if wanted]
    for parameter in [p for p in optimizer.state if id(p) not in kept]:
        del optimizer.state[parameter]
    if _is_elementwise(optimizer) and any(isinstance(named[n], DTensor) or named[n].is_cuda for n in own):
        LocalUpdate(optimizer)
    return optimizer


def _is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    return kind.__name__ in _ELEMENTWISE and kind.__module__.startswith("torch.")


def prefer_fused(optimizer: torch.optim.Optimizer) -> None:
    """Takes Adam's one-pass kernel unless the user chose one: the same update, without temporaries."""
    for group in optimizer.param_groups if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else ():
        chosen = group["fused"] is not None or group["foreach"] is not None
        plain = all(
            type(p) in (nn.Parameter, DTensor) and p.dtype == torch.float32 and p.is_contiguous()
            for p in group["params"]
        )
        if plain and not (chosen or group["differentiable"] or group["capturable"]):
            group["fused"] = True


def build_scheduler(
    training: Training, optimizer: torch.optim.Optimizer
) -> torch.optim.lr_scheduler.LRScheduler | None:
    with blame_user("Training.scheduler"):
        return training.scheduler(optimizer) if training.scheduler else None


@dataclass
class OptimizerFacts:
    fused: bool
    """The ranks will take a kernel that needs no temporaries."""
    state_factor: float = 2.0  # Adam's two moments
    whole_weights_reason: str | None = None
    """Why no weight may be divided between devices."""
    one_stage_reason: str | None = None
    """Why all weights must be on one stage."""


def inspect_optimizer(training: Training, spec: JobSpec, model: nn.Module) -> OptimizerFacts:
    """Takes steps on small stand-ins, which also finds mistakes before any device is taken."""
    real = dict(model.named_parameters())
    trained = [name for name, parameter in real.items() if parameter.requires_grad]
    if not trained:
        raise UserError("the model has no parameter that requires a gradient", "InvalidEntrypoint")
    small = stand_ins(real)
    optimizer = build_optimizer(training, small, small)
    build_scheduler(training, optimizer)
    prefer_fused(optimizer)
    facts = OptimizerFacts(all(group.get("fused") for group in optimizer.param_groups))
    kind = type(optimizer).__name__
    if not _is_elementwise(optimizer):
        facts.whole_weights_reason = f"{kind} may read each one whole"
    try:
        before = torch.get_rng_state()
        optimizer.step()
        if facts.whole_weights_reason and torch.get_rng_state().equal(before):
            again, half = stand_ins(real), trained[: len(trained) // 2]
            partial = build_optimizer(training, again, half)
            build_scheduler(training, partial)
            partial.step()
            if not all(again[name].equal(small[name]) for name in half):
                facts.one_stage_reason = f"{kind} updates each weight from the others too"
    except Exception:  # It may need a GPU, or sparse gradients.
        return facts
    state_bytes = 0.0
    for name in trained:
        state = [v for v in optimizer.state[small[name]].values() if isinstance(v, torch.Tensor) and v.ndim]
        state_bytes += sum(tensor.nbytes for tensor in state) / max(small[name].nbytes, 1) * real[name].nbytes
    facts.state_factor = state_bytes / max(sum(real[name].nbytes for name in trained), 1)
    return facts


def stand_ins(real: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    generator, small = torch.Generator().manual_seed(0), {}
    for name, parameter in real.items():
        values = torch.randn([2, *(min(size, 16) for size in parameter.shape)], generator=generator)
        value, gradient = values.to(parameter.dtype)
        small[name] = nn.Parameter(value.clone(), parameter.requires_grad)
        small[name].grad = gradient.clone() if parameter.requires_grad else None
        vars(small[name]).update(vars(parameter))
    return small
