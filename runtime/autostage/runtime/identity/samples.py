"""Summarises a few samples of a data set as a `DataSummary`, which shows whether the data has changed."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from autostage.runtime.data.samples import SampleStream
from autostage.runtime.output.identity import DataSummary

_SAMPLES = 32
_MAX_DEPTH = 6
_MAX_FIELDS = 16
_MAX_VALUES = 2**16
"""How many values of one tensor are read, at even distances."""


def summarize_samples(samples: SampleStream, dataset: Any, code_dirs: Sequence[str]) -> DataSummary:
    summary, length = _Accumulator(code_dirs), None
    for sample in samples.one_pass(_SAMPLES):
        summary.add(sample, "sample", _MAX_DEPTH)
        summary.count += 1
    if isinstance(digest := getattr(dataset, "content_digest", None), str):  # It covers every sample.
        summary.digest.update(digest.encode())
    with suppress(TypeError, NotImplementedError):  # A stream may have a __len__ that only raises.
        length = len(dataset) if isinstance(dataset, Sized) else None
    floats = {field: [float(np.sqrt(sums[0])), *sums[1:].tolist()] for field, sums in summary.sums.items()}
    marks = {
        field: [(mark.real, mark.imag) for mark in each[: summary.count].tolist()]
        for field, each in summary.marks.items()
    }
    return DataSummary(length=length, digest=summary.digest.hexdigest()[:32], floats=floats, marks=marks)


class _Accumulator:
    """Accumulates a digest of exact values, and sums of floats, which may differ by rounding."""

    def __init__(self, code_dirs: Sequence[str]) -> None:
        self._code_dirs, self._position = code_dirs, 0
        self.digest = hashlib.sha256()
        self.sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self.marks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(_SAMPLES, complex))
        self.count = 0

    def add(self, value: Any, field: str, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self._note(tuple(value.shape))
            flat = (
                value.to_sparse().coalesce().values() if value.layout != torch.strided else value
            ).detach()
            flat = (torch.view_as_real(flat) if flat.is_complex() else flat).flatten()
            flat = flat[:: len(flat) // _MAX_VALUES + 1].cpu()
            self._add_numbers((flat.double() if flat.is_floating_point() else flat).numpy(), field)
        elif isinstance(value, str):
            for folder in self._code_dirs:  # Each local run unpacks a ConfigMap's code somewhere else.
                value = value.replace(folder, "")
            self._add_exact(value, field)
        elif value is None or isinstance(value, int | bytes):
            self._add_exact(value, field)
        elif isinstance(value, float) or hasattr(value, "__array_interface__") or _are_numbers(value):
            array = np.asarray(value)
            self._note(array.shape)
            flat_array = array.reshape(-1)[:: array.size // _MAX_VALUES + 1]
            if array.dtype.kind in "biuf":
                self._add_numbers(flat_array, field)
            elif depth:
                self._add_each(flat_array.tolist(), field, depth)
        elif depth and isinstance(value, Mapping):
            for key in sorted(value, key=str):
                self._note(str(key))
                self.add(value[key], f"{field}.{key}", depth - 1)
        elif depth and isinstance(value, list | tuple):
            self._add_each(value, field, depth)
        elif depth and hasattr(value, "__dict__"):
            self.add(vars(value), field, depth - 1)

    def _add_each(self, items: Sequence[Any], field: str, depth: int) -> None:
        self._note(len(items))
        for index, item in enumerate(items):
            self.add(item, f"{field}[{min(index, 3)}]", depth - 1)

    def _add_exact(self, value: object, field: str) -> None:
        self._note(value)
        self._mark(np.exp(1j * zlib.crc32(repr(value).encode(errors="replace"))), field)

    def _mark(self, mark: complex, field: str) -> None:
        field = field if field in self.marks or len(self.marks) < _MAX_FIELDS else "others"
        self.marks[field][self.count] += mark

    def _add_numbers(self, values: np.ndarray, field: str) -> None:
        finite = np.nan_to_num(values.astype(np.float64), nan=0, posinf=1, neginf=-1).clip(-1e100, 1e100)
        self._mark((finite * _directions()[: len(finite)]).sum(), field)
        if values.dtype.kind != "f":
            self.digest.update(values.astype("<i8").tobytes())
            return
        values = finite
        angles = np.arange(self._position, self._position + len(values), dtype=np.uint64) ** 2 % 1_000_003
        self._position += len(values)
        field = field if field in self.sums or len(self.sums) < _MAX_FIELDS else "others"
        self.sums[field] += [(values * other).sum() for other in (values, np.cos(angles), np.sin(angles))]

    def _note(self, value: object) -> None:
        self.digest.update(repr(value).encode(errors="replace"))


@cache
def _directions() -> np.ndarray:
    return np.exp(1j * (np.arange(_MAX_VALUES, dtype=np.int64) ** 2 % 1_000_003))


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) in ({int}, {float})
