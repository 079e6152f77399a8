"""Decides how far a plan may divide the weights without changing what the optimizer does."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime.optim.factory import (
    BuiltOptimizer,
    NoLargeFills,
    ValuesRead,
    call_factories,
    needs_closure,
    prefer_fused,
    watching_values,
)
from autostage.runtime.optim.known_optimizers import (
    code_of,
    is_elementwise,
    is_per_weight,
    may_read_weights,
    reaches_model,
    step_hooks,
    writable_shared_numbers,
)
from autostage.runtime.optim.offload.eligibility import why_no_offload
from autostage.runtime.optim.plateau import PlateauStepper
from autostage.runtime.optim.state import OptimizerState
from autostage.runtime.optim.trial import (
    small_copies,
    step_scheduler,
    step_with,
    updates_subsets_identically,
    watching_settings,
)
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import summary


@dataclass
class OptimizerFacts:
    """What the planner must know about the optimizer: its memory, and how it limits the plan."""

    fused: bool
    """Whether the ranks will use a fused kernel, which needs no temporaries."""
    state_factor: float = 2.0  # Adam's two moments
    whole_weights_reason: str | None = None
    """Why no weight may be divided between devices."""
    one_stage_reason: str | None = None
    """Why all weights must be on one stage."""
    offload_reason: str | None = None
    """Why its state must stay on a GPU."""


def inspect_optimizer(training: Training, spec: JobSpec, model: nn.Module) -> OptimizerFacts:
    """Builds and tries the user's optimizer. This also finds its mistakes before any device is taken."""
    real = dict(model.named_parameters())
    if not any(parameter.requires_grad for parameter in real.values()):
        raise UserError("the model has no parameter that requires a gradient", "InvalidEntrypoint")
    small = small_copies(real)
    at_full_size, reads_values = _at_full_size(training, real)
    try:
        tried = call_factories(training, small)
    except UserError:
        if at_full_size is None:
            raise
        tried = None  # It may check the shapes, or take the weights from a closure.
    built = at_full_size or tried
    assert built
    PlateauStepper.of(built.scheduler, training, spec.training)
    prefer_fused(built.optimizer)
    facts = OptimizerFacts(all(group.get("fused") for group in built.optimizer.param_groups))

    kind, doubt = type(built.optimizer).__name__, None
    if reads_values:
        doubt = "Training.optimizer reads the weights' values"
    elif may_read_weights(built.scheduler):
        doubt = "the scheduler may read weights or gradients"
    reason = _why_it_needs_all_weights(training, built, tried, model)
    is_listed = is_per_weight(built.optimizer) and not doubt
    with watching_settings([] if is_listed and not built.scheduler else [training.loss, model]) as changed:
        if not reason and not is_listed:
            reason = _fails_trial(training, real, built, tried, doubt)
        if tried:
            with suppress(Exception):  # It may need a GPU, or sparse gradients.
                facts.state_factor = _state_factor(tried, small, real)
            with suppress(Exception):  # It may refuse to run past its last step.
                step_scheduler(tried)
    if tried:
        state = OptimizerState(tried.optimizer)
        if spec.output:  # The ranks check again after their first step.
            state.require_savable(small)
        if not is_listed and (place := state.loose_tensors()):
            reason = reason or f"{kind} keeps tensors in `{place}`, which stages could not save by weight"
    if changed:
        reason = reason or "the optimizer or the scheduler changes a number that the loss reads"
    if spec.devices.type == "gpu":
        with watching_settings([] if is_listed else [training.loss, model]):
            facts.offload_reason = reason or doubt or why_no_offload(training, real, built, tried)
    if not is_elementwise(built.optimizer):
        doubt = f"{kind} may read each one whole"
    facts.one_stage_reason, facts.whole_weights_reason = reason, reason or doubt
    return facts


def _at_full_size(training: Training, real: dict[str, nn.Parameter]) -> tuple[BuiltOptimizer | None, bool]:
    """Builds the optimizer on the real shapes, and says if it wants values, which a deferred model lacks."""
    trained = [parameter.requires_grad for parameter in real.values()]
    try:
        with watching_values(real.values(), stop=True), NoLargeFills():
            return call_factories(training, real), False
    except (ValuesRead, UserError):  # A real mistake comes again on the stand-ins.
        return None, True
    finally:  # A rank traces before it calls them.
        for parameter, flag in zip(real.values(), trained, strict=True):
            parameter.requires_grad_(flag)


def _why_it_needs_all_weights(
    training: Training, built: BuiltOptimizer, tried: BuiltOptimizer | None, model: nn.Module
) -> str | None:
    """Returns why the optimizer, its hooks or the scheduler may reach beyond a stage's weights."""
    optimizer = built.optimizer
    kind = type(optimizer).__name__
    for hook in step_hooks(optimizer):
        name = f"the optimizer's step hook `{getattr(hook, '__name__', type(hook).__name__)}`"
        if may_read_weights(hook) or reaches_model([hook], model):
            return f"{name} may read or change any weight"
        if writable_shared_numbers(hook, [training.loss, model]):
            return f"{name} may change a number that the loss reads"
    if needs_closure(optimizer):
        return f"{kind} evaluates the loss again within a step"
    # It was built on small copies, so it has no legitimate reference to the model.
    if tried and reaches_model(code_of(tried.optimizer), model):
        return f"{kind} reaches the model other than through its own parameters"
    if reaches_model([(tried or built).scheduler], model):
        return "the scheduler reaches the model"
    return None


def _fails_trial(
    training: Training,
    real: dict[str, nn.Parameter],
    built: BuiltOptimizer,
    tried: BuiltOptimizer | None,
    doubt: str | None,
) -> str | None:
    kind = type(built.optimizer).__name__
    if tried is None or type(tried.optimizer) is not type(built.optimizer):
        return f"{kind} could not be tried on small weights"
    try:
        if updates_subsets_identically(training, real):
            return None
    except Exception as error:
        return f"{kind} could not be tried on a part of the weights ({summary(error):.200})"
    return doubt or f"{kind} updates each weight from the others too, or draws random numbers"


def _state_factor(
    tried: BuiltOptimizer, small: dict[str, nn.Parameter], real: dict[str, nn.Parameter]
) -> float:
    trained = {name: weight for name, weight in small.items() if weight.requires_grad}
    optimizer, state_bytes = tried.optimizer, 0.0
    if isinstance(optimizer, torch.optim.LBFGS):
        return 2 * optimizer.param_groups[0]["history_size"] + 4
    step_with(tried, trained)
    for name, weight in trained.items():
        state = [
            v for _, v in OptimizerState(optimizer).slots(weight) if isinstance(v, torch.Tensor) and v.ndim
        ]
        state_bytes += sum(tensor.nbytes for tensor in state) / max(weight.nbytes, 1) * real[name].nbytes
    return state_bytes / max(sum(real[name].nbytes for name in trained), 1)
