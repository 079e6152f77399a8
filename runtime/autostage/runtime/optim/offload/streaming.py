"""Passes host tensors through a GPU in batches, so that it holds two batches at most.

A batch arrives on one side stream while the one before is updated and then leaves on another, since PCIe
carries both ways at once. The host waits only at the end. Device memory is allocated and freed on the
rank's own stream, where it reuses what the activations have left. That stream waits for a copy before its
memory goes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch

from autostage.runtime.tensor_io.pieces import local_tensor


class WeightPart(NamedTuple):
    """A weight, or a run of the elements that this rank holds of it."""

    weight: torch.Tensor
    elements: slice | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this part of a tensor that is shaped like the rank's part of the weight."""
        return tensor if self.elements is None else tensor.view(-1)[self.elements]


Stored = dict[str, torch.Tensor]
"""A part's tensors, by their names."""
Copies = list[tuple[torch.Tensor, torch.Tensor]]
"""Pairs of a target and its source."""


def _in_batches(weights: Mapping[torch.Tensor, bool], limit: int) -> Iterator[list[WeightPart]]:
    """Groups the weights into batches of `limit` bytes, or of one larger weight that may not be cut."""
    batch: list[WeightPart] = []
    room = limit
    for weight, may_cut in weights.items():
        values = local_tensor(weight)
        parts = [(WeightPart(weight), values.nbytes)]
        if may_cut and values.nbytes > limit:
            count, length = values.numel(), max(limit // values.itemsize, 1)
            parts = [
                (
                    WeightPart(weight, slice(start, start + length)),
                    min(length, count - start) * values.itemsize,
                )
                for start in range(0, count, length)
            ]
        for part, size_bytes in parts:
            if batch and size_bytes > room:
                yield batch
                batch, room = [], limit
            batch.append(part)
            room -= size_bytes
    if batch:
        yield batch


class StateStreams:
    """The two side streams of a device. On a CPU there are none, and each copy is made at once."""

    def __init__(self, device: torch.device, batch_bytes: int) -> None:
        """`batch_bytes` counts the weights, whose state may be several times as large."""
        self._device, self._batch_bytes = device, batch_bytes
        self._arriving, self._leaving = (
            torch.Stream(device) if device.type == "cuda" else None for _ in range(2)
        )

    def run(
        self,
        weights: Mapping[torch.Tensor, bool],
        stored: Callable[[WeightPart], Stored],
        update: Callable[[list[WeightPart], list[Stored]], Copies],
    ) -> None:
        """Calls `update` with each batch and the device's copies of what is `stored` for its parts.

        `weights` says of each whether it may be cut. It returns once the last copy has reached the host,
        where a hook or a scheduler may read or reset the state at once.
        """
        batches = list(_in_batches(weights, self._batch_bytes))
        arrived = self._fetch(map(stored, batches[0])) if batches else []
        leaving: Copies = []
        for index, batch in enumerate(batches):
            self._join()
            leaving.clear()
            following = batches[index + 1] if index + 1 < len(batches) else []
            current, arrived = arrived, self._fetch(map(stored, following))
            leaving = update(batch, current)
            current.clear()
            self._copy(leaving, self._leaving)
        if self._leaving is not None:
            self._leaving.synchronize()

    def _fetch(self, parts: Iterable[Stored]) -> list[Stored]:
        fetched, copies = list[Stored](), Copies()
        for part in parts:
            fetched.append({name: torch.empty_like(host, device=self._device) for name, host in part.items()})
            copies += zip(fetched[-1].values(), part.values(), strict=True)
        self._copy(copies, self._arriving)
        return fetched

    def _copy(self, copies: Copies, stream: torch.Stream | None) -> None:
        if stream is not None:
            stream.wait_stream(torch.accelerator.current_stream(self._device))
        with torch.no_grad(), nullcontext() if stream is None else stream:
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def _join(self) -> None:
        for stream in (self._arriving, self._leaving):
            if stream is not None:
                torch.accelerator.current_stream(self._device).wait_stream(stream)
