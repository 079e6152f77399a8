"""Builds the user's optimizer and scheduler for one rank's parameters."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from autostage.api.errors import UserError
from autostage.runtime.model.deferred_init import SMALLEST_DEFERRED_BYTES, TENSOR_EXPORTS, reads_values
from autostage.runtime.optim.known_optimizers import is_elementwise
from autostage.runtime.optim.local_update import LocalUpdate
from autostage.runtime.tensor_io.pieces import local_tensor
from autostage.runtime.torch_private import TorchDispatchMode, tree_leaves
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.seeding import seeded_entropy

_FILLS = {"zeros_like", "ones_like", "full_like", "empty_like"}


class BuiltOptimizer(NamedTuple):
    """The user's optimizer and its scheduler, if any."""

    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler | None


def call_factories(training: Training, named: Mapping[str, nn.Parameter]) -> BuiltOptimizer:
    """Calls `Training.optimizer` and `Training.scheduler`.

    They see every parameter, so groups and schedulers are the same on all ranks.
    """
    with blame_user("Training.optimizer"), seeded_entropy():
        optimizer = training.optimizer(list(named.items()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(
            f"Training.optimizer returned {type(optimizer).__name__}, not a torch.optim.Optimizer",
            "InvalidEntrypoint",
        )
    known = {id(parameter) for parameter in named.values()}
    if any(id(parameter) not in known for group in optimizer.param_groups for parameter in group["params"]):
        raise UserError(
            "Training.optimizer holds a parameter that it was not given; make every trained "
            "parameter a part of the model, and build the optimizer from its argument",
            "InvalidEntrypoint",
        )
    with blame_user("Training.scheduler"), seeded_entropy():
        return BuiltOptimizer(optimizer, training.scheduler(optimizer) if training.scheduler else None)


def build_optimizer(
    training: Training,
    named: Mapping[str, nn.Parameter],
    own: Mapping[str, nn.Parameter],
    whole_shapes: Mapping[str, tuple[int, ...]] = {},
    offload: bool = False,
) -> BuiltOptimizer:
    """Builds an optimizer that steps only `own` of the model's `named` parameters.

    `whole_shapes` gives the full shape of each tensor-parallel shard. With `offload`, state that the factory
    fills with one number takes no memory, until `OffloadedOptimizer` writes it out on the host.
    """
    shown = {name: p if name in whole_shapes else own.get(name, p) for name, p in named.items()}
    with ExitStack() as stack:
        for name, shape in whole_shapes.items():
            stack.enter_context(_shaped(shown[name], shape))
        if whole_shapes or offload:
            stack.enter_context(NoLargeFills())
        built = call_factories(training, shown)
    keep_only(built.optimizer, {shown[name]: parameter for name, parameter in own.items()}, offload)
    if is_elementwise(built.optimizer) and any(isinstance(p, DTensor) or p.is_cuda for p in own.values()):
        LocalUpdate(built.optimizer)
    return built


@contextmanager
def _shaped(parameter: nn.Parameter, shape: tuple[int, ...]) -> Iterator[None]:
    """Shows a shard with its full shape, since a factory may derive a rate from a weight's width.

    A job whose factory reads values gets no tensor parallelism.
    """
    values = parameter.data
    parameter.data = values.new_zeros(()).expand(shape)
    try:
        yield
    finally:
        parameter.data = values


def keep_only(
    optimizer: torch.optim.Optimizer, kept: Mapping[nn.Parameter, nn.Parameter], offload: bool = False
) -> None:
    """Drops all other parameters from the optimizer.

    `kept` maps a parameter that the factory saw to the one that is to be stepped.
    """
    for group in optimizer.param_groups:
        if "param_names" in group:
            names = zip(group["param_names"], group["params"], strict=True)
            group["param_names"] = [name for name, parameter in names if parameter in kept]
        # In place, since an optimizer may hold the list.
        group["params"][:] = [kept[parameter] for parameter in group["params"] if parameter in kept]
    for shown in [key for key in optimizer.state if isinstance(key, torch.Tensor)]:
        state = optimizer.state.pop(shown)
        if (parameter := kept.get(shown)) is not None:  # type: ignore[call-overload]
            optimizer.state[parameter] = _refilled(state, parameter, offload)


def _refilled(state: Any, parameter: nn.Parameter, offload: bool) -> Any:
    """Expands state that `NoLargeFills` left as one number, such as Adagrad's initial accumulator."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if type(value) is torch.Tensor and value.ndim and not value.is_sparse and not any(value.stride()):
            number = value[(0,) * value.ndim]
            if offload:
                state[key] = number.expand(local_tensor(parameter).shape)
            else:
                state[key] = torch.full_like(parameter, number.item(), dtype=value.dtype)
    return state


class NoLargeFills(TorchDispatchMode):
    """Makes `zeros_like` and its kin return one expanded number, so a factory's state takes no memory."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        like = args[0] if func.overloadpacket.__name__ in _FILLS else None
        if like is not None and (_has_storage(like) or isinstance(like, DTensor)) and like.ndim:
            is_large = like.numel() * like.itemsize >= SMALLEST_DEFERRED_BYTES
            if is_large or not any(like.stride()):
                number = torch.empty((), dtype=like.dtype, device=like.device)
                return func(number, *args[1:], **(kwargs or {})).expand(like.shape)
        return func(*args, **(kwargs or {}))


class ValuesRead(BaseException):
    """Raised when a factory reads a weight's values.

    It is no `Exception`, which the user's code might catch.
    """


@contextmanager
def watching_values(parameters: Collection[nn.Parameter], stop: bool = False) -> Iterator[list[None]]:
    """Yields a list that gets an item for each op that reads the parameters' values.

    With `stop`, the first such op raises `ValuesRead`.
    """
    reads: list[None] = []
    memory = {p.untyped_storage().data_ptr() for p in parameters if _has_storage(p)} - {0}

    def check(values: Any) -> None:
        if any(_has_storage(v) and v.untyped_storage().data_ptr() in memory for v in tree_leaves(values)):
            reads.append(None)
            if stop:
                raise ValuesRead

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if reads_values(func):
                check((args, kwargs))
            return func(*args, **(kwargs or {}))

    class Exports(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in TENSOR_EXPORTS:
                check(args)
            return func(*args, **(kwargs or {}))

    with Ops(), Exports():
        yield reads


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` requires a closure to evaluate the loss again, as L-BFGS's does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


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
