"""Runs a model factory without holding the weights that this process does not need.

A large parameter is *deferred* when it is an ordinary CPU tensor over a scratch buffer that all
deferred parameters share. Unlike a meta tensor it takes the same paths through the user's code as a
real one, so buffers get their values.
"""

import gc
import mmap
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from autostage.api.errors import UserError
from autostage.runtime.model.modes import recording_mode_calls, settle_modes
from autostage.runtime.torch_private import TorchDispatchMode, tree_leaves, written_arguments
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.seeding import seed_host

SMALLEST_DEFERRED_BYTES = 2**16

_HUGE_BYTES = 2**30
# Without it the kernel refuses a mapping larger than the machine's memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0

_CPU = torch.device("cpu")
_FACTORIES = {"empty", "zeros", "ones", "rand", "randn"}
_COPIES = {"clone", "_to_copy"}
TENSOR_EXPORTS = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class AnonymousPages:
    """A private memory mapping, which costs no memory until it is written."""

    def __init__(self, size_bytes: int) -> None:
        self._buffer = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        flat = torch.frombuffer(self._buffer, dtype=tensor.dtype, count=tensor.numel())
        return flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())

    def release(self) -> None:
        self._buffer.madvise(mmap.MADV_DONTNEED)


class _Scratch:
    """The memory that deferred tensors share: one mapping for each power of two in size."""

    def __init__(self) -> None:
        self._pages: dict[int, AnonymousPages] = {}
        self._addresses: set[int] = set()

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        capacity = 1 << (tensor.nbytes - 1).bit_length()
        if capacity not in self._pages:
            self._pages[capacity] = AnonymousPages(capacity)
        deferred = self._pages[capacity].like(tensor)
        self._addresses.add(deferred.data_ptr())
        return deferred

    def holds(self, value: Any) -> bool:
        return storage_of(value) is not None and value.untyped_storage().data_ptr() in self._addresses


_scratch = _Scratch()
is_deferred = _scratch.holds


def defer(tensors: Iterable[torch.Tensor]) -> None:
    """Drops the tensors' values, by pointing them at the shared scratch buffer."""
    for tensor in tensors:
        tensor.data = _scratch.like(tensor)


def storage_of(value: Any) -> StorageWeakRef | None:
    """Identifies the memory of a dense CPU tensor, and does not keep it alive."""
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and value.is_cpu:
        return StorageWeakRef(value.untyped_storage())
    return None


def is_large(tensor: torch.Tensor) -> bool:
    return storage_of(tensor) is not None and tensor.nbytes >= SMALLEST_DEFERRED_BYTES


def reads_values(func: Any) -> bool:
    """Whether an ATen op reads its operands' values, and not only their shapes."""
    name = func.overloadpacket.__name__
    return not (func.is_view or name.endswith("_like") or name.startswith("new_"))


def state_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def any_alive(storages: Collection[StorageWeakRef | None]) -> bool:
    def alive() -> bool:
        return any(storage and not storage.expired() for storage in storages)

    if alive():
        gc.collect()  # It takes a while, so only when it could change the answer.
    return alive()


@dataclass
class DeferredModel:
    """A model whose large parameters are deferred, and what is needed to initialise them later."""

    model: nn.Module
    creation_order: list[str | None]
    """The names of large parameters in the order in which the factory made them, which is all that
    identifies one before the model is complete. None for one that it dropped."""
    uninitialized: set[str]
    """The parameters and buffers that do not yet have the values of `build_materialized`."""
    attributes_exact: bool = True
    """Whether attributes and closures are as `build_materialized` makes them."""
    can_reinitialize: bool = True
    """Whether calling the factory again gives the values.

    Not if it initialises parameters made outside it.
    """

    @classmethod
    def of(cls, model: nn.Module, made: list[nn.Parameter]) -> "DeferredModel":
        tensors = state_tensors(model)
        names = {id(tensor): name for name, tensor in tensors.items()}
        deferred = {name for name, tensor in tensors.items() if is_deferred(tensor)}
        return cls(model, [names.get(id(parameter)) for parameter in made], deferred)


class _SkipInitialisers(TorchDispatchMode):
    """Skips the ops that write to deferred parameters, and tracks which other values come out wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.wrong: set[StorageWeakRef | None] = set()
        self.lost_track = self._skipped_draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if (skipped := self._skip(func, args, kwargs)) is not None:
            self._skipped_draws |= draws
            self.wrong.add(storage_of(skipped))
            return skipped
        result = func(*args, **kwargs)
        if (draws and self._skipped_draws) or (
            reads_values(func) and any(map(self.is_wrong, tree_leaves((args, kwargs))))
        ):
            for value in [*tree_leaves(result), *written_arguments(func, args, kwargs)]:
                if storage := storage_of(value):
                    self.wrong.add(storage)
                elif value is not None and not getattr(value, "is_meta", False):
                    self.lost_track |= not _in_torchs_initialiser()
        return result

    def is_wrong(self, value: Any) -> bool:
        return (storage := storage_of(value)) is not None and (storage in self.wrong or is_deferred(value))

    def exported(self, tensor: torch.Tensor) -> None:
        self.lost_track |= self.is_wrong(tensor)

    def _skip(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        if func.overloadpacket.__name__ in _FACTORIES and kwargs.get("device", _CPU) == _CPU:
            shaped = torch.empty(args[0], dtype=kwargs.get("dtype"), device="meta")
            if shaped.nbytes >= _HUGE_BYTES:
                return _scratch.like(shaped)
        elif args and is_deferred(args[0]):
            if func.overloadpacket.__name__ in _COPIES and args[0].numel():
                layout = kwargs.get("memory_format") or torch.preserve_format
                return _scratch.like(
                    torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="meta", memory_format=layout)
                )
            if any(written is args[0] for written in written_arguments(func, args, kwargs)):
                return args[0]
        return None


def _in_torchs_initialiser() -> bool:
    """Whether `nn.init` is the caller. `trunc_normal_` reads its values, but only to draw some again."""
    return any(frame.f_code.co_filename == nn.init.__file__ for frame, _ in traceback.walk_stack(None))


class _Advancing(TorchDispatchMode):
    """Reports progress at each op, so that a slow factory is not taken for a hang."""

    def __init__(self, advance: Callable[[], None]) -> None:
        super().__init__()
        self._advance = advance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._advance()
        return func(*args, **(kwargs or {}))


def build_materialized(
    factory: Callable[[], nn.Module], seed: int, advance: Callable[[], None] | None = None
) -> nn.Module:
    """Returns the model that plain PyTorch gets from `torch.manual_seed(seed); factory()`."""
    with _Advancing(advance) if advance else nullcontext():
        model = build(factory, seed)
    if any(map(is_deferred, model.parameters())):
        raise cached_model_error()
    return model


def cached_model_error() -> UserError:
    return UserError(
        "Training.model returned weights that it had cached from an earlier call; "
        "build a new model in each call",
        "InvalidEntrypoint",
    )


def build_deferred(
    factory: Callable[[], nn.Module], seed: int, advance: Callable[[], None] = lambda: None
) -> DeferredModel:
    """Calls the factory with its large parameters deferred. `advance` is called to report progress."""
    made: dict[int, nn.Parameter] = {}
    constructed, mode = set[int](), _SkipInitialisers()

    def on_construction(parameter: nn.Parameter) -> None:
        advance()
        constructed.add(id(parameter))
        if is_large(parameter):
            made[id(parameter)] = parameter
            parameter.data = on_assignment(parameter, parameter.data)

    def on_assignment(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if id(tensor) in made and is_large(value) and not is_deferred(value):
            value = _scratch.like(value)
            mode.wrong.add(storage_of(value))
        return value

    with watching_parameters(on_construction, on_assignment, mode.exported), mode:
        model = build(factory, seed)
    deferred, tensors = DeferredModel.of(model, list(made.values())), state_tensors(model)
    deferred.uninitialized = {
        name for name, tensor in tensors.items() if mode.lost_track or mode.is_wrong(tensor)
    }
    # With the model's own tensors moved off it, deferred memory still in use is held by something else.
    made.clear()
    defer(filter(is_deferred, tensors.values()))
    elsewhere = mode.wrong - set(map(storage_of, tensors.values()))
    deferred.attributes_exact = not (mode.lost_track or any_alive(elsewhere))
    deferred.can_reinitialize = all(
        id(parameter) in constructed
        for name, parameter in model.named_parameters()
        if name in deferred.uninitialized
    )
    return deferred


def build(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    seed_host(seed)
    with blame_user("building the model"), recording_mode_calls() as mode_calls:
        model = factory()
    if not isinstance(model, nn.Module):
        raise UserError(
            f"Training.model returned {type(model).__name__}, not a torch.nn.Module", "InvalidEntrypoint"
        )
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise UserError(
            "the model has lazy modules; give them their sizes, or call the model once inside the factory",
            "InvalidEntrypoint",
        )
    with blame_user("building the model"):
        settle_modes(model, filter(is_pretrained, model.modules()), mode_calls)
    return model


def is_pretrained(module: nn.Module) -> bool:
    """Whether the module is a Hugging Face model."""
    return hasattr(module, "from_pretrained") and hasattr(getattr(module, "config", None), "save_pretrained")


@contextmanager
def watching_parameters(
    constructed: Callable[[nn.Parameter], None],
    assigned: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    exported: Callable[[torch.Tensor], None],
) -> Iterator[None]:
    """Reports what no op shows: new parameters, assignments to `.data`, and exports to NumPy or lists.

    `assigned` returns the value that `tensor.data = value` is to set.
    """
    construct = nn.Parameter.__new__

    def construct_and_report(cls: Any, *args: Any, **kwargs: Any) -> Any:
        parameter = construct(cls, *args, **kwargs)
        constructed(parameter)
        return parameter

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func == SET_DATA:
                args = args[0], assigned(*args)
            elif func in TENSOR_EXPORTS:
                exported(args[0])
            return func(*args, **(kwargs or {}))

    # from_pretrained's threads would otherwise load weights faster than they are freed.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with patch.object(nn.Parameter, "__new__", staticmethod(construct_and_report)), Watch():
        yield
