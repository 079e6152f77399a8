"""Reads a pickle without calling or importing anything that it names.

Each name becomes a placeholder that only records what the pickle does with it. `to_value` then makes the few
kinds of value that version 1 held.
"""

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar

import numpy as np
import torch

from autostage.runtime.user_code.plain_values import NotPlain, dtype_named, instance_of, plain_class

_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8"},
}
_PURE: dict[str, Any] = {
    **{
        f"{m}.{kind.__name__}": kind
        for m in ("builtins", "__builtin__")
        for kind in (set, frozenset, complex)
    },
    **{"torch.Size": torch.Size, "torch.device": torch.device, "_codecs.encode": str.encode},
    **{"collections.OrderedDict": OrderedDict, "collections.Counter": Counter, "collections.deque": deque},
}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class PickledCall:
    """A record of a call that a pickle asked for, and of what it then did with the result."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]
    items: list[Any]

    def __new__(cls, *arguments: Any) -> "PickledCall":
        call = super().__new__(cls)
        call.arguments, call.state, call.pairs, call.items = arguments, None, [], []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Call", (PickledCall,), {"module": module, "name": name})

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def read(file: io.BytesIO) -> Any:
    try:
        return _Unpickler(file).load()
    except Exception as error:  # Any error can come of damaged bytes.
        raise ValueError(f"a pickle cannot be read ({error})") from error


def to_value(
    read_value: Any,
    storage: Callable[[Any], bytes],
    device: torch.device,
    unknown: Callable[[PickledCall], Any],
) -> Any:
    """Builds a real value from what `read` returned.

    `storage` returns the bytes behind a persistent id. `unknown` returns a value for a call not known here.
    """

    def convert(value: Any) -> Any:
        if type(value) is dict:
            return {convert(key): convert(item) for key, item in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(convert, value))
        if isinstance(value, type) and issubclass(value, PickledCall):
            is_dtype = value.module == "torch" and isinstance(vars(torch).get(value.name), torch.dtype)
            return dtype_named(value.name) if is_dtype else unknown(value())
        return build(value) if isinstance(value, PickledCall) else value

    def build(call: PickledCall) -> Any:
        name, arguments = f"{call.module}.{call.name}", call.arguments
        if name in _PURE or name == "collections.defaultdict":
            if name in _PURE:
                made = _PURE[name](*convert(arguments))
            else:
                made = defaultdict(_DEFAULTS.get(arguments[0].name) if arguments else None)
            for key, item in call.pairs:
                made[convert(key)] = convert(item)
            for item in call.items:
                made.append(convert(item))
            return made
        if name in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            held, offset, shape, strides = arguments[:4]
            return tensor(held, offset, shape, strides, convert(arguments[6]) if name.endswith("3") else None)
        if call.module.startswith("numpy") and call.name in ("scalar", "_frombuffer", "_reconstruct"):
            return array(call)
        try:
            kind = plain_class(call.module, call.name)
        except NotPlain:
            return unknown(call)
        if issubclass(kind, Enum):
            return kind(*convert(arguments))
        if hasattr(kind, "state_dict"):  # a scheduler or an optimizer, which is live and not data
            return unknown(call)
        return instance_of(kind, convert(arguments if issubclass(kind, tuple) else call.state or {}))

    def tensor(held: Any, offset: int, shape: Any, strides: Any, dtype: torch.dtype | None) -> torch.Tensor:
        if isinstance(held, PickledCall):  # Outside torch.save, a storage is a file in torch's first format.
            file = io.BytesIO(held.arguments[0])
            *_, held, _ = (read(file) for _ in range(5))
            raw = file.read()[8:]
        else:
            raw = storage(held)
        dtype = dtype or dtype_named(_STORAGES[held[1].name.removesuffix("Storage")])
        flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        values = flat.as_strided(shape, strides, offset).clone()
        return values if held[3] == "cpu" else values.to(device)

    def array(call: PickledCall) -> Any:
        if call.name == "scalar":
            return np.frombuffer(convert(call.arguments[1]), call.arguments[0].arguments[0])[0]
        if call.name == "_frombuffer":
            raw, dtype, shape, order = call.arguments[:4]
        else:
            _, shape, dtype, by_columns, raw = call.state
            order = "F" if by_columns else "C"
        return np.frombuffer(convert(raw), dtype.arguments[0]).reshape(shape, order=order).copy()

    return convert(read_value)
