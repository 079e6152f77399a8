"""Lets a script load or construct a Hugging Face model without reading or drawing its large weights."""

import copy
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedModel

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.skeletons import build_skeleton, keeping_random_state
from autostage.runtime.adapters.hf import unread_weights
from autostage.runtime.adapters.hf.unread_weights import PendingValues, UnreadWeight, WeightOrigin
from autostage.runtime.model.deferred_init import SMALLEST_DEFERRED_BYTES, DeferredModel, is_deferred
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.safetensors_header import read_header
from autostage.runtime.user_code.seeding import HostRandomState
from autostage.runtime.weights.pretrained import ConvertedTensor, forget_converted_values
from autostage.runtime.weights.random_init import build_exact_deferred, initialize_pieces

SMALLEST_UNDRAWN_BYTES = 2**26
"""A smaller model is constructed as usual, which takes less time."""
_SINGLE_DRAWS = 8
"""Each draw of one weight runs the constructor. A script that needs more is likely to need them all."""
_PLACEMENT = ("device_map", "max_memory", "offload_folder", "tp_plan", "kernel_config", "disable_mmap")
_QUANTIZATION = ("quantization_config", "load_in_4bit", "load_in_8bit")

_is_on = False


@contextmanager
def unread_models() -> Iterator[None]:
    """On leaving, weights that no `Training` has taken over get their values."""
    load = vars(PreTrainedModel)["from_pretrained"].__func__
    # For good, since CPython cannot take a `__new__` away again.
    PreTrainedModel.__new__ = staticmethod(_new)
    with patch.object(PreTrainedModel, "from_pretrained", classmethod(partial(_load, load))), switched(True):
        yield
    if unread_weights.any_unsettled():
        gc.collect()
    unread_weights.settle()


@contextmanager
def switched(is_on: bool) -> Iterator[None]:
    global _is_on
    before, _is_on = _is_on, is_on
    try:
        yield
    finally:
        _is_on = before


def _load(from_pretrained: Callable[..., Any], kind: type, *args: Any, **options: Any) -> Any:
    for name in _QUANTIZATION:
        if options.get(name) and not getattr(options[name], "dequantize", False):
            raise refused(f"from_pretrained({name}=...)", "load the model in bfloat16; a plan divides it")
    options = {name: value for name, value in options.items() if name not in _PLACEMENT}
    if hasattr(PreTrainedModel, "set_use_kernels"):
        options["use_kernels"] = False
    if "flash" in str(options.get("attn_implementation")):  # The runtime picks the flash kernel through sdpa.
        del options["attn_implementation"]
    if not _is_on or not hasattr(PreTrainedModel, "_load_pretrained_model"):
        return from_pretrained(kind, *args, **options)
    state, folders = HostRandomState.current(), list[Path]()
    with switched(False):
        try:
            with _recording_conversions(folders):
                result = from_pretrained(kind, *args, **options)
        except NotImplementedError:  # This model writes to its weights as it is loaded.
            state.restore()
            return from_pretrained(kind, *args, **options)
    if folders:
        _replace_converted(result[0] if isinstance(result, tuple) else result, folders[0])
    return result


@contextmanager
def _recording_conversions(folders: list[Path]) -> Iterator[None]:
    """Hands transformers lazy tensors in place of the files' contents, and notes the files' folder."""
    load = PreTrainedModel._load_pretrained_model

    def load_lazily(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(load).bind(*args, **kwargs)
        files = [Path(file).absolute() for file in call.arguments.get("checkpoint_files") or ()]
        is_plain = not getattr(call.arguments.get("load_config"), "is_quantized", True)
        is_stored = files and files[0].suffix == ".safetensors" and call.arguments.get("state_dict") is None
        if is_plain and is_stored and not folders:
            call.arguments["state_dict"] = {
                key: ConvertedTensor(torch.empty(stored.shape, dtype=stored.dtype, device="meta"), stored)
                for file in files
                for key, stored in read_header(file).items()
            }
            folders.append(files[0].parent)
        return load(*call.args, **call.kwargs)

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load_lazily)):
        yield


def _replace_converted(model: nn.Module, folder: Path) -> None:
    def replacement(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(tensor, ConvertedTensor):
            return None
        origin = WeightOrigin(name, partial(_read_converted, tensor), folder=folder)
        is_weight = isinstance(tensor, nn.Parameter)
        if is_weight and tensor.numel() * tensor.itemsize >= SMALLEST_DEFERRED_BYTES:
            return _unread_like(tensor, origin)
        origin.read(values := torch.empty(tensor.shape, dtype=tensor.dtype))
        return nn.Parameter(values, tensor.requires_grad) if is_weight else values

    _replace_tensors(model, replacement)


def _read_converted(tensor: ConvertedTensor, into: torch.Tensor) -> None:
    tensor.read([0] * into.ndim, into, lambda: None)
    forget_converted_values()


def _unread_like(weight: torch.Tensor, origin: WeightOrigin) -> UnreadWeight:
    return UnreadWeight.of(PendingValues(origin, weight.shape, [weight.dtype]), weight.requires_grad)


def _replace_tensors(
    model: nn.Module, replacement: Callable[[str, torch.Tensor], torch.Tensor | None]
) -> None:
    """Replaces parameters and buffers, and keeps tied ones tied."""
    new = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (made := replacement(name, tensor)) is not None:
            if getattr(tensor, "_is_hf_initialized", False):
                vars(made)["_is_hf_initialized"] = True
            new[id(tensor)] = made, tensor
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: new[id(old)][0] for name, old in table.items() if id(old) in new})  # type: ignore[misc]


def _new(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Diverts the call of `__init__` that follows. A copy is made without arguments, and has no such call."""
    if _is_on and (args or kwargs) and torch.get_default_device().type == "cpu":
        diversion = patch.object(kind, "__init__", lambda model, *_, **__: construct(model))

        def construct(model: nn.Module) -> None:
            diversion.stop()
            _Construction(kind, args, kwargs).initialize(model)

        diversion.start()
    return object.__new__(kind)


class _Construction:
    """A call of a model's class, which gives the same random weights whenever it is repeated."""

    def __init__(self, kind: Any, args: Any, kwargs: Any) -> None:
        self._kind, self._arguments = kind, (args, kwargs)
        self._state, self._dtype = HostRandomState.current(), torch.get_default_dtype()
        self._creation_order: list[str | None] = []
        self._draws, self._whole = 0, dict[str, torch.Tensor]()

    def initialize(self, model: nn.Module) -> None:
        args, kwargs = self._arguments
        if not self._is_large():
            self._kind.__init__(model, *args, **kwargs)
            return
        first_arguments = copy.deepcopy(self._arguments)
        deferred = build_exact_deferred(lambda: self._construct(model), 0, lambda: None)
        self._arguments, self._creation_order = first_arguments, deferred.creation_order

        def replacement(name: str, weight: torch.Tensor) -> torch.Tensor | None:
            if not is_deferred(weight):
                return None
            return _unread_like(weight, WeightOrigin(name, partial(self._draw, name), construct=self))

        _replace_tensors(model, replacement)

    def __call__(self) -> nn.Module:
        model = object.__new__(self._kind)
        with keeping_random_state(), patch.object(self, "_arguments", copy.deepcopy(self._arguments)):
            return self._construct(model)

    def _is_large(self) -> bool:
        args, kwargs = self._arguments
        if any(isinstance(value, nn.Module | torch.Tensor) for value in (*args, *kwargs.values())):
            return False
        try:
            with torch.device("meta"):
                return sum(weight.nbytes for weight in self().parameters()) >= SMALLEST_UNDRAWN_BYTES
        except Exception:  # It needs values. A real mistake comes again.
            return False

    def _construct(self, model: nn.Module) -> nn.Module:
        dtype, (args, kwargs) = torch.get_default_dtype(), self._arguments
        self._state.restore()
        torch.set_default_dtype(self._dtype)
        try:
            with switched(False):
                self._kind.__init__(model, *args, **kwargs)
        finally:
            torch.set_default_dtype(dtype)
        return model

    def _draw(self, name: str, into: torch.Tensor) -> None:
        self._draws += 1
        if self._draws == _SINGLE_DRAWS + 1:
            self._whole = {name: weight.data for name, weight in self().named_parameters()}
        if name in self._whole:
            into.copy_(self._whole.pop(name))
            return
        pieces = [TensorPiece.whole(name, into)]
        with keeping_random_state():
            deferred = DeferredModel(build_skeleton(self), self._creation_order, set())
            initialize_pieces(self, 0, deferred, pieces, pieces)
