"""Brings what the passes of all ranks add to the named values to rank 0, and finishes the values there."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autostage.runtime.capture.formulas import PassValues, ValueFormulas
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.torch_private import tree_map_only


class ValueLog:
    """A rank's `PassValues` of one step or one evaluation."""

    def __init__(
        self, parallel: ParallelContext, trains: bool, finish: Callable[[list[PassValues]], dict[str, float]]
    ) -> None:
        self._parallel, self._trains, self.finish = parallel, trains, finish
        self._passes: list[tuple[tuple[int, int], PassValues]] = []

    @property
    def has_values(self) -> bool:
        """False also if all that a model without a graph returned are tensors with rows."""
        return any(not each.expressions or any(each.expressions.values()) for _, each in self._passes)

    def clear(self) -> None:
        self._passes = []

    def add(self, index: int, own: PassValues) -> None:
        """Keeps this stage's part of the replica's pass number `index`.

        In training it does not wait for the GPU: the copies have arrived when the step's loss has.
        """
        parallel = self._parallel
        if not parallel.leads_replica:
            return
        # A replica takes a run of a step's batch, and every n-th of an evaluation's batches.
        place = (parallel.replica, index) if self._trains else (index, parallel.replica)
        self._passes.append((place, _with_tensors(own, self._to_host)))

    def gather(self) -> list[PassValues]:
        """Returns all passes on rank 0, in the order of their samples, and nothing elsewhere.

        It is a collective call, and empties the log.
        """
        parallel = self._parallel
        own = [(place, _with_tensors(each, torch.Tensor.numpy)) for place, each in self._passes]
        self.clear()
        everyone: list[Any] = [own] + [[]] * (parallel.dims.devices - 1)
        if parallel.dims.devices > 1:
            dist.gather_object(
                own, None if parallel.rank else everyone, group=parallel.host_group, group_dst=0
            )
        merged: dict[tuple[int, int], PassValues] = {}
        for place, each in (item for items in everyone for item in items) if parallel.rank == 0 else ():
            first = merged.setdefault(place, each)
            first.terms.update(each.terms)
            first.rows.update(each.rows)
        return [merged[place] for place in sorted(merged)]

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        dtype = torch.float32 if is_narrow else tensor.dtype
        return tensor.detach().resolve_conj().to("cpu", dtype, non_blocking=self._trains, copy=True)


def pass_of_terms(
    values: ValueFormulas, terms: Mapping[int, torch.Tensor], samples: int, sizes: Sequence[int]
) -> PassValues:
    """Returns what a pass of the graph adds, given the terms that this rank's chunks computed."""
    read = {index for formula in values.formulas.values() for index in formula.terms}
    own = PassValues(samples, tuple(sizes), {index: term for index, term in terms.items() if index in read})
    own.rows = {name: terms[index] for name, index in values.rows.items() if index in terms}
    return own


def finished_values(values: ValueFormulas | None, passes: Sequence[PassValues]) -> dict[str, float]:
    """Returns the values of all the passes together. Without formulas, those that they `returned` count."""
    formulas = values.formulas if values and passes else {}
    results = {name: formula.of(passes) for name, formula in formulas.items() if not formula.per_pass}
    for name in dict.fromkeys([*formulas, *(name for each in passes for name in each.returned)]):
        if name in results:
            continue
        having = [each for each in passes if name in each.returned or name in formulas]
        own = [
            np.asarray(each.returned[name], np.float64).item()
            if name in each.returned
            else formulas[name].of([each])
            for each in having
        ]
        total = sum(each.samples for each in having)
        results[name] = sum(number * each.samples / total for number, each in zip(own, having, strict=True))
    return {name: result for name, result in results.items() if not math.isnan(result)}


def _with_tensors(own: PassValues, convert: Callable[[torch.Tensor], Any]) -> PassValues:
    held = {name: table for name, table in vars(own).items() if isinstance(table, dict) and table}
    return replace(own, **{name: tree_map_only(torch.Tensor, convert, table) for name, table in held.items()})
