"""Stores Python values without pickle, so that reading them runs no code from the file.

A value becomes JSON in which all but null, booleans, numbers, strings and lists is `{kind: content}`.
"""

import base64
import enum
import io
import json
import math
import random
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from autostage.runtime.user_code.frames import is_user_file

_HOST = torch.device("cpu")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, str, bool)}
_SPELT: dict[str, Any] = {"float": float, "complex": complex, "device": torch.device, "PosixPath": PosixPath}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
_LENGTH_BYTES = 8


class NotPlain(ValueError):
    """Raised for a value that cannot be stored, or rebuilt, without running code."""


def dumps(value: Any) -> bytes:
    """Returns the JSON's length, the JSON, and the tensors' bytes. Equal values give equal bytes."""
    data = io.BytesIO()

    def store(raw: bytes) -> list[int]:
        return [data.tell(), data.write(raw)]

    text = json.dumps(_encode_whole(value, store), separators=(",", ":")).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text + data.getvalue()


def loads(stored: bytes, device: torch.device = _HOST) -> Any:
    """Reads what `dumps` wrote. Tensors that were on a GPU go to `device`."""
    end = _LENGTH_BYTES + int.from_bytes(stored[:_LENGTH_BYTES], "little")
    decoder = _Decoder(lambda at: stored[end + at[0] : end + at[0] + at[1]], device)
    return decoder.decode(json.loads(stored[_LENGTH_BYTES:end]))


def to_json(value: Any) -> Any:
    """Encodes a value as a JSON document, with tensors in base64, for files that people read."""
    return _encode_whole(value, lambda raw: base64.b64encode(raw).decode())


def from_json(document: Any) -> Any:
    return _Decoder(base64.b64decode, _HOST).decode(document)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise NotPlain(f"{name} is not a dtype")
    return dtype


def plain_class(module: str, name: str) -> Any:
    """Looks up a class of plain data without importing anything, or raises `NotPlain`.

    A class with `__call__` or `__del__` is refused, since its instances would be code.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found in (Namespace, SimpleNamespace):
        return found
    if (
        isinstance(found, type)
        and is_user_file(getattr(sys.modules.get(found.__module__), "__file__", None) or "<")
        and not any(name in vars(base) for base in found.__mro__ for name in ("__call__", "__del__"))
        and (issubclass(found, enum.Enum) or _is_named_tuple(found) or found.__new__ is object.__new__)
    ):
        return found
    raise NotPlain(f"{module}.{name} is not plain data")


def instance_of(kind: Any, content: Any) -> Any:
    """Builds an enum member, a named tuple or an object from its content, without running `__init__`."""
    if issubclass(kind, enum.Enum):
        return kind[content]
    if _is_named_tuple(kind):
        return tuple.__new__(kind, content)
    instance = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(instance).update(content)
    return instance


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _encode_whole(value: Any, store: Callable[[bytes], Any]) -> Any:
    try:
        return _encode(value, store)
    except RecursionError:
        raise NotPlain(f"this {type(value).__name__} holds itself") from None


def _encode(value: Any, store: Callable[[bytes], Any]) -> Any:
    kind, name = type(value), type(value).__name__

    def each(items: Any) -> list[Any]:
        return [_encode(item, store) for item in items]

    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return each(value)
    if _SEQUENCES.get(name) is kind:
        return {name: each(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)}
    if _MAPPINGS.get(name) is kind:
        return {name: [each(pair) for pair in value.items()]}
    if _SPELT.get(name) is kind or kind is torch.dtype:
        return {name: str(value)}
    if kind in (torch.Tensor, torch.nn.Parameter):
        return _encode_tensor(value.detach(), store)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"numpy": [value.dtype.str, shape, store(value.tobytes())]}
    match value:
        case bytes() | bytearray():
            return {"bytes": store(bytes(value))}
        case io.BytesIO():
            return {"BytesIO": store(value.getvalue())}
        case range():
            return {"range": [value.start, value.stop, value.step]}
        case deque():
            return {"deque": [each(value), value.maxlen]}
        case defaultdict() if value.default_factory in _DEFAULTS.values():
            return {"defaultdict": each([value.default_factory.__name__, dict(value)])}  # type: ignore[union-attr]
        case random.Random() if kind is random.Random:
            return {"Random": each(value.getstate())}
        case np.random.RandomState():
            return {"RandomState": each(value.get_state())}
        case np.random.Generator():
            return {"numpy.Generator": each([value.bit_generator.state])}
        case torch.Generator():
            return {"Generator": each([value.device.type != "cpu", value.get_state()])}
    if plain_class(kind.__module__, kind.__qualname__) is not kind:
        raise NotPlain(f"{kind.__qualname__} cannot be found by its name")
    content: Any
    if isinstance(value, enum.Enum | tuple):
        content = value.name if isinstance(value, enum.Enum) else list(value)
    elif hasattr(value, "__dict__") and not any(vars(base).get("__slots__") for base in kind.__mro__):
        content = dict(vars(value))
    else:
        raise NotPlain(f"{kind.__qualname__} is not plain data")
    return {"object": each([kind.__module__, kind.__qualname__, content])}


def _encode_tensor(tensor: torch.Tensor, store: Callable[[bytes], Any]) -> Any:
    if str(tensor.layout) in _LAYOUTS:
        coo = tensor.to_sparse().coalesce()
        parts = [str(tensor.layout), coo.indices(), coo.values(), list(coo.shape)]
        return {"sparse": _encode(parts, store)}
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise NotPlain("a tensor of this kind has no plain values")
    flat = tensor.cpu().resolve_conj().contiguous()
    raw = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().tobytes()
    return {"Tensor": [str(tensor.dtype), list(tensor.shape), not tensor.is_cpu, store(raw)]}


class _Decoder:
    def __init__(self, fetch: Callable[[Any], bytes], device: torch.device) -> None:
        self._fetch, self._device = fetch, device

    def decode(self, document: Any) -> Any:
        if isinstance(document, list):
            return [self.decode(item) for item in document]
        if not isinstance(document, dict):
            return document
        try:
            ((kind, content),) = document.items()
            return self._build(kind, self.decode(content))
        except (TypeError, LookupError, RuntimeError) as error:
            raise NotPlain(f"a stored value is not understood ({error})") from error

    def _build(self, kind: str, content: Any) -> Any:
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](content)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(content))
        if kind == "device" and content.startswith("cuda"):
            return self._device
        if kind in _SPELT:
            return _SPELT[kind](content)
        generator: Any
        match kind, content:
            case "dtype", name:
                return dtype_named(name)
            case "Tensor", [dtype, shape, on_gpu, at]:
                raw, dtype = bytearray(self._fetch(at)), dtype_named(dtype)
                flat = torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)
                return flat.view(shape).to(self._device) if on_gpu else flat.view(shape)
            case "sparse", [layout, indices, values, shape]:
                coo = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
                return coo if _LAYOUTS[layout] == torch.sparse_coo else coo.to_sparse(layout=_LAYOUTS[layout])
            case "numpy", [dtype, shape, at]:
                array = np.frombuffer(self._fetch(at), np.dtype(dtype))  # It refuses arrays of objects.
                return array[0] if shape is None else array.reshape(shape).copy()
            case "bytes", at:
                return self._fetch(at)
            case "BytesIO", at:
                return io.BytesIO(self._fetch(at))
            case "range", limits:
                return range(*limits)
            case "deque", [items, longest]:
                return deque(items, longest)
            case "defaultdict", [default, items]:
                return defaultdict(_DEFAULTS[default], items)
            case "object", [module, name, attributes]:
                return instance_of(plain_class(module, name), attributes)
            case "Random", state:
                (generator := random.Random()).setstate(tuple(state))
            case "RandomState", state:
                (generator := np.random.RandomState()).set_state(tuple(state))
            case "numpy.Generator", [state]:
                generator = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
                generator.bit_generator.state = state
            case "Generator", [on_gpu, state]:
                generator = torch.Generator(self._device if on_gpu else _HOST).set_state(state)
            case _:
                raise NotPlain(f"a stored value is of the unknown kind {kind!r}")
        return generator
