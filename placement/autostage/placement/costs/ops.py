"""The time of each op on a device: measured where a profile has it, else from a roofline."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from autostage.api.documents.graph import Graph, Op
from autostage.api.documents.profile import Profile, Timing
from autostage.placement.hardware.device import Device

_AMOUNTS = (("flops", "backward_flops"), ("bytes_moved", "backward_bytes_moved"))


def scaled_column(ops: Sequence[Op], name: str) -> NDArray[np.float64]:
    """Returns a `Scaled` field with a row for each op."""
    return np.fromiter(chain.from_iterable(map(attrgetter(name), ops)), float, 2 * len(ops)).reshape(-1, 2)


class OpTimes:
    """The time of each op, as one rank of a tensor group runs it."""

    def __init__(
        self, graph: Graph, tensor: int, profiles: Sequence[Profile] = (), whole: Graph | None = None
    ) -> None:
        """If `graph` is a rank's part of the `whole` graph, its ops take their part of the measured times."""
        ops = graph.ops
        self._part = np.array([1 if op.tensor_block is None else 1 / tensor for op in ops])[:, None]
        self._flops, self._bytes = (
            np.stack([scaled_column(ops, name) for name in names], axis=1) for names in _AMOUNTS
        )
        self._fp32_products = np.array([op.fp32_product for op in ops])[:, None]
        self._serial = np.array([op.serial_traffic for op in ops])[:, None]
        self._dispatched = np.array([(op.kind != "input", op.needs_grad) for op in ops], dtype=float)
        self._profiles = {(p.device, p.cores): p for p in profiles if p.fingerprint == graph.fingerprint}
        is_part = self._profiles and whole is not None and whole is not graph
        self._whole = OpTimes(whole, 1, profiles) if whole and is_part else None
        self._members: dict[int, list[int]] = {}
        for index, op in enumerate(ops if self._profiles else ()):
            if op.timing is not None:
                self._members.setdefault(op.timing, []).append(index)

    def is_measured(self, device: Device) -> bool:
        return bool(self._timings(device))

    def seconds(self, device: Device, samples: int) -> NDArray[np.float64]:
        """Returns a row for each op: its forward and its backward time."""
        whole = self._roofline(device, samples, slice(None))
        if self._whole:
            undivided = self._whole._roofline(device, samples, slice(None))
            whole *= self._whole.seconds(device, samples) / np.maximum(undivided, 1e-15)
        for members, timing in () if self._whole else self._timings(device):
            whole[members] = self._from_timing(device, samples, members[0], timing) * _slowdown(device)
        # A shard does its part of the work, but all of the dispatching.
        dispatch = np.minimum(whole, device.op_seconds * self._dispatched)
        return dispatch + (whole - dispatch) * self._part

    def update_seconds_per_byte(self, device: Device) -> float:
        profile = self._profile(device)
        if profile is None or profile.update_seconds_per_byte is None:
            return device.update_seconds_per_byte
        return profile.update_seconds_per_byte * _slowdown(device)

    def _profile(self, device: Device) -> Profile | None:
        return self._profiles.get((device.name, max(device.cores, 1) if device.is_cpu else 0))

    def _timings(self, device: Device) -> list[tuple[list[int], Timing]]:
        profile = self._profile(device)
        timings = profile.timings if profile else {}
        return [(self._members[key], timing) for key, timing in timings.items() if key in self._members]

    def _roofline(self, device: Device, samples: int, ops: int | slice) -> NDArray[np.float64]:
        fp32_rate = min(device.fp32_flops_per_second, device.flops_per_second)
        rates = np.where(self._fp32_products[ops], fp32_rate, device.flops_per_second)
        compute = self._flops[ops] @ (1, samples) / rates
        traffic = self._bytes[ops] @ (1, samples) / device.bytes_per_second
        # A core packs a matrix and then multiplies it; a GPU hides one behind the other.
        is_serial = device.is_cpu | self._serial[ops]
        roofline = np.where(is_serial, compute + traffic, np.maximum(compute, traffic))
        return roofline + device.op_seconds * self._dispatched[ops]

    def _from_timing(self, device: Device, samples: int, op: int, timing: Timing) -> NDArray[np.float64]:
        """Interpolates between measured sizes. Beyond them, the time changes as the roofline does."""
        directions = (timing.forward_seconds, timing.backward_seconds)
        measured = np.array([np.interp(samples, timing.samples, seconds) for seconds in directions])
        nearest = min(max(samples, timing.samples[0]), timing.samples[-1])
        if nearest == samples:
            return measured
        there, here = (self._roofline(device, size, op) for size in (nearest, samples))
        return measured * np.divide(here, there, out=np.ones(2), where=there > 0)


def _slowdown(device: Device) -> float:
    """The factor for ranks that share a core, since a profile is measured with a core to itself."""
    return 1 / min(device.cores, 1) if device.is_cpu else 1
