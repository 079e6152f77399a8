"""Tries whether an optimizer steps a part of the weights as it does among all of them.

The trial is on small stand-ins, with gradients of many sizes, and jumps ahead to the steps that the
optimizer's settings and code name, since a warm-up may hide what it does later.
"""

import random
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.runtime.optim.factory import BuiltOptimizer, build_optimizer, call_factories, needs_closure
from autostage.runtime.optim.known_optimizers import without_hooks
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import is_user_file
from autostage.runtime.user_code.plain_numbers import numbers_in
from autostage.runtime.user_code.references import codes_in, reachable
from autostage.runtime.user_code.seeding import seed_host

_WIDTH = 16
_MAX_WEIGHTS = 24
_PARTS = 3
_FIRST_STEPS = 5
_GRADIENT_SCALES = (1, 1, 1, 1e-3, 1e-6, 1e3, 1, 1e5)
_MAX_MILESTONES = 12
_LATE_STEP = 10**6

Stepper = Callable[[torch.optim.Optimizer], Callable[[], None]]
"""Returns what to call in place of the optimizer's `step`."""


def small_copies(real: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Returns a small random parameter in place of each real one, with its dtype and attributes."""
    generator, small = torch.Generator().manual_seed(0), {}
    for name, parameter in real.items():
        values = torch.randn([min(size, _WIDTH) for size in parameter.shape], generator=generator)
        small[name] = nn.Parameter(values.to(parameter.dtype), parameter.requires_grad)
        vars(small[name]).update(vars(parameter))
    return small


def step_with(
    built: BuiltOptimizer,
    weights: Mapping[str, nn.Parameter],
    step: int = 0,
    scale: float = 1,
    take_step: Callable[[], None] | None = None,
) -> None:
    """Takes one step with synthetic gradients.

    They keep a direction, as real ones do, since only then do adaptive rates grow.
    """
    for name, weight in weights.items():
        lasting, noise = (
            torch.randn(weight.shape, generator=torch.Generator().manual_seed(hash((name, part)) % 2**32))
            for part in (-1, step)
        )
        weight.grad = (scale * (lasting + noise / 2)).to(weight.dtype)
    seed_host(step)
    with without_hooks(built.optimizer):
        if needs_closure(built.optimizer):
            built.optimizer.step(lambda: 1.0)
        else:
            (take_step or built.optimizer.step)()


def updates_subsets_identically(training: Training, real: Mapping[str, nn.Parameter]) -> bool:
    """Whether subsets of the weights get the updates that they get among all.

    It lets the optimizer's errors through.
    """
    names = _representatives([name for name, parameter in real.items() if parameter.requires_grad])
    milestones = _milestones(call_factories(training, small_copies(real)))
    whole = _history(training, real, names, names, milestones)
    shuffled = random.Random(0).sample(names, len(names))
    for part in filter(None, (shuffled[first::_PARTS] for first in range(_PARTS))):
        if not _agrees(_history(training, real, names, part, milestones), whole):
            return False
    return True


def steps_identically(training: Training, real: Mapping[str, nn.Parameter], stepper: Stepper) -> bool:
    """Whether another way to take a step gives the optimizer's own updates. It lets errors through."""
    names = _representatives([name for name, parameter in real.items() if parameter.requires_grad])
    milestones = _milestones(call_factories(training, small_copies(real)))
    return _agrees(*(_history(training, real, names, names, milestones, way) for way in (stepper, None)))


def _agrees(history: list[dict[str, torch.Tensor]], whole: list[dict[str, torch.Tensor]]) -> bool:
    return all(
        torch.allclose(values, expected[name], 0, 0, equal_nan=True)
        for weights, expected in zip(history, whole, strict=True)
        for name, values in weights.items()
    )


def _representatives(names: list[str]) -> list[str]:
    """Picks the weights to try. Blocks repeat, so the first weights of each kind stand for the rest."""
    seen, ranks = Counter[str](), {}
    for name in names:
        seen[kind := re.sub(r"\d+", "", name)] += 1
        ranks[name] = seen[kind]
    return sorted(names, key=ranks.__getitem__)[: max(_MAX_WEIGHTS, len(seen))]


def _history(
    training: Training,
    real: Mapping[str, nn.Parameter],
    tried: Collection[str],
    own: Collection[str],
    milestones: list[int],
    stepper: Stepper | None = None,
) -> list[dict[str, torch.Tensor]]:
    """The `own` weights after each step. As on a stage, the other `tried` ones have no values."""
    small = small_copies(real)
    for name in set(tried) - set(own):
        small[name].data.zero_()
    weights = {name: small[name] for name in own}
    seed_host(0)
    built, history = build_optimizer(training, small, weights), list[dict[str, torch.Tensor]]()
    take_step = stepper(built.optimizer) if stepper else None

    def step(scale: float) -> None:
        step_with(built, weights, len(history), scale, take_step)
        if built.scheduler is not None and not isinstance(built.scheduler, ReduceLROnPlateau):
            built.scheduler.step()
        history.append({name: weight.detach().clone() for name, weight in weights.items()})

    for _ in range(_FIRST_STEPS):
        step(1)
    before = {number.place: number.value for number in numbers_in(built)}
    step(1)
    counters = [n for n in numbers_in(built) if n.value - before.get(n.place, n.value) == 1]
    for scale in _GRADIENT_SCALES:
        step(scale)
    for milestone in milestones:
        for counter in counters:
            counter.set(milestone - 2)
        # Huge gradients have left their mark on the weights, beside which a small step would not show.
        for name, weight in weights.items():
            weight.data.copy_(history[0][name])
        for scale in (1, 1, 1e3, 1):
            step(scale)
    for counter in counters:  # One in a closure outlasts this optimizer.
        counter.set(counter.value - _FIRST_STEPS - 1)
    return history


def _milestones(built: BuiltOptimizer) -> list[int]:
    """Returns the whole numbers in the optimizer's settings and code, any of which may be a step."""
    numbers = {number.value for number in numbers_in(built)}
    for value, _ in reachable(built):
        if type(value) is FunctionType and is_user_file(value.__code__.co_filename):
            constants = [constant for code in codes_in(value.__code__) for constant in code.co_consts]
            numbers |= {constant for constant in constants if type(constant) in (int, float)}
    steps = sorted(int(number) for number in numbers if 10 < number < _LATE_STEP and number % 1 == 0)
    return [*steps[-_MAX_MILESTONES:], _LATE_STEP]


@contextmanager
def watching_settings(roots: list[Any]) -> Iterator[list[Any]]:
    """Lists the numbers of the loss and the model that change meanwhile, and puts them back.

    A scheduler may anneal a term of the loss in this way. A graph would keep the first value.
    """
    before, changed = list(numbers_in(roots)), list[Any]()
    yield changed
    for number in before:
        if number.now() != number.value:
            changed.append(number.key)
            number.set(number.value)


def step_scheduler(built: BuiltOptimizer) -> None:
    """Steps the scheduler once at the start, and once long after any warm-up."""
    scheduler = built.scheduler
    if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
        return
    with warnings.catch_warnings(action="ignore"):
        scheduler.step()
        scheduler.last_epoch = _LATE_STEP
        scheduler.step()
