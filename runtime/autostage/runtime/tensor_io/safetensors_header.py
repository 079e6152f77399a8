"""The header of a safetensors file. The library can only map a whole file, and write one from memory."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from autostage.runtime.tensor_io.files import StoredTensor

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Raises ValueError for a file that is damaged or of another format."""
    (header, data), size, tensors = _parse(path), path.stat().st_size, {}
    try:
        for key in header.keys() - {"__metadata__"}:
            dtype, shape = _DTYPES[header[key]["dtype"]], header[key]["shape"]
            start, stop = header[key]["data_offsets"]
            if stop - start != math.prod(shape) * dtype.itemsize or data + stop > size:
                raise ValueError(f"{key} is cut short")
            strides = [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
            tensors[key] = StoredTensor(path, data + start, dtype, shape, strides)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its header is not understood ({error})") from error
    return tensors


def read_metadata(path: Path) -> dict[str, str]:
    return _parse(path)[0].get("__metadata__") or {}


def _parse(path: Path) -> tuple[Any, int]:
    """Returns the header, and the position at which the tensors begin."""
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if _LENGTH_BYTES + length > path.stat().st_size:
            raise ValueError("its header is longer than the file")
        return json.loads(file.read(length)), _LENGTH_BYTES + length


def header_for(
    tensors: Mapping[str, tuple[Sequence[int], torch.dtype]], metadata: Mapping[str, str] = {}
) -> bytes:
    """Returns a file's header. The tensors' bytes must follow it in this order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    stop = 0
    for key, (shape, dtype) in tensors.items():
        start, stop = stop, stop + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _NAMES[dtype], "shape": list(shape), "data_offsets": [start, stop]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
