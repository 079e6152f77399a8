"""The moving average of the weights, in host memory."""

import torch

from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.optim.moving_average import MovingAverage, average_dtype
from autostage.runtime.optim.offload.host_memory import HostTensors
from autostage.runtime.optim.offload.streaming import Copies, StateStreams, Stored, WeightPart
from autostage.runtime.tensor_io.pieces import local_tensor

_AVERAGE = "average"


class OffloadedAverage(MovingAverage):
    """A `MovingAverage` whose tensors are on the host, each shaped as this rank's shard of its weight."""

    def __init__(self, local: LocalState, decay: float, host: HostTensors, streams: StateStreams) -> None:
        super().__init__(local, decay)
        self._host, self._streams = host, streams

    def allocate(self, name: str) -> torch.Tensor:
        weight = local_tensor(self._local.tensors[name])
        return self._host.reserve(name, weight, average_dtype(weight))

    def update(self) -> None:
        names: dict[torch.Tensor, str] = {weight: name for name, weight in self._averaged().items()}
        new = {name: self.allocate(name) for name in names.values() if name not in self.tensors}
        self.tensors |= new

        def stored(part: WeightPart) -> Stored:
            name = names[part.weight]
            return {} if name in new else {_AVERAGE: part.of(self.tensors[name])}

        def update(batch: list[WeightPart], fetched: list[Stored]) -> Copies:
            copies = Copies()
            for part, before in zip(batch, fetched, strict=True):
                host = part.of(self.tensors[names[part.weight]])
                values = part.of(local_tensor(part.weight)).to(host.dtype)
                copies.append((host, before[_AVERAGE].lerp_(values, 1 - self._decay) if before else values))
            return copies

        self._streams.run({weight: local_tensor(weight).is_contiguous() for weight in names}, stored, update)
