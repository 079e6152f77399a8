"""Training state under plan-independent keys.

model/<name>              a parameter or buffer, whole
optimizer/<name>/<key>    the optimizer's state for that parameter; see `OptimizerState`
average/<name>            that parameter's moving average
powersgd/<name>/error     what PowerSGD has not yet sent of that parameter's gradients, as the replicas' mean
powersgd/<name>/factor    where its next iteration starts
values                    see `PythonValues`
omitted                   the frozen weights that are not under model/; see `OmittedWeight`
layout                    see `ModelLayout`
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.runtime.checkpoint.formats.reader import VALUES
from autostage.runtime.checkpoint.formats.version_2 import RankItems
from autostage.runtime.checkpoint.frozen import FrozenWatch
from autostage.runtime.checkpoint.loader import CheckpointLoader, DamagedCheckpoint
from autostage.runtime.checkpoint.python_values import PythonValues
from autostage.runtime.distributed.local_state import LocalState, local_values
from autostage.runtime.optim.moving_average import MovingAverage
from autostage.runtime.optim.offload.stepping import OffloadedOptimizer
from autostage.runtime.optim.state import OptimizerState, serialised
from autostage.runtime.parallel.grad_sync.power_sgd import PowerSgdState
from autostage.runtime.tensor_io.pieces import TensorPiece, local_tensor, whole_shape
from autostage.runtime.tensor_io.replicated import ReplicatedPieces, copy_from_first_replica, in_batches
from autostage.runtime.weights.extra_state import is_dense

# Above this a CPU rank saves its live tensors, as a copy could nearly double its memory.
_LARGEST_COPY_BYTES = 2**27


@dataclass
class TrainingState:
    """All that a checkpoint holds of one rank: weights, optimizer, PowerSGD's state and Python values."""

    model: nn.Module
    local: LocalState
    optimizer: torch.optim.Optimizer
    values: PythonValues
    compression: PowerSgdState
    average: MovingAverage | None
    offloaded: OffloadedOptimizer | None

    def to_save(self, omitted: Collection[str]) -> tuple[RankItems, bool]:
        """Returns this rank's part in host memory, and whether it is the live tensors and not a copy."""
        local, parallel = self.local, self.local.parallel
        # Weights and optimizer state are divided separately, as on loading, so a rank reads what it wrote.
        items, weights, replicated = (
            RankItems(self._buffers_to_save()),
            ReplicatedPieces(local),
            ReplicatedPieces(local),
        )
        for name, parameter in local.parameters.items():
            if parallel.stage not in local.stages[name]:
                continue
            if name not in omitted:
                weights.add(name, f"model/{name}", parameter)
            for slot, value in OptimizerState(self.optimizer).slots(parameter):
                key = f"optimizer/{name}/{slot}"
                if not isinstance(value, torch.Tensor):
                    if parallel.rank == parallel.dims.rank(local.stages[name][0]):
                        items.objects[key] = serialised(key, value)
                elif local_tensor(value).shape == local_tensor(parameter).shape:
                    replicated.add(name, key, value.to_dense() if value.is_sparse else value)
                else:
                    replicated.add_whole(name, key, value)
        averages = self._divided_averages(self.average.tensors if self.average else {})
        own = weights.own_part() + replicated.own_part() + averages.own_part()
        live = parallel.device.type == "cpu" and sum(p.values.nbytes for p in own) > _LARGEST_COPY_BYTES
        if self.offloaded:  # A copy of its state would double the pod's memory.
            live = True
            torch.accelerator.synchronize(parallel.device)
        items.pieces += [piece if live and piece.values.is_cpu else _on_host(piece) for piece in own]
        items.pieces += map(_on_host, self._compression_to_save().own_part())  # A backward pass writes to it.
        if values := self.values.dump(local):
            items.objects[VALUES] = values
        return items, live

    def require_savable(self) -> None:
        """Raises now if a later `to_save` would fail on the optimizer's state."""
        OptimizerState(self.optimizer).require_savable(self.local.parameters)

    def weights_are_finite(self) -> bool:
        weights = (local_values(parameter) for parameter in self.local.parameters.values())
        # Unlike isfinite(), the extremes need no tensor as large as the weight.
        ends = [torch.aminmax(w) for w in weights if w.numel() and w.is_floating_point()]
        return not ends or bool(torch.stack([end.double() for pair in ends for end in pair]).isfinite().all())

    def load(self, loader: CheckpointLoader, frozen: FrozenWatch) -> None:
        """Loads all but the weights and buffers, which a rank loads before it builds its optimizer.

        If any of it is damaged, everything is loaded from the checkpoint before, the weights too.
        """
        while True:
            try:
                slots = self._read_optimizer(loader)
                buffers = self._read_new_buffers(loader)
                self._load_compression(loader)
                self._load_average(loader)
                break
            except DamagedCheckpoint as damage:
                loader.skip_damaged(damage)
                loader.load_weights(self.local, frozen)
        for (name, slot), value in slots.items():
            OptimizerState(self.optimizer).put(self.local.tensors[name], slot, value)
        for name, buffer in buffers.items():
            path, _, leaf = name.rpartition(".")
            module = self.model.get_submodule(path)
            vars(module).pop(leaf, None)
            # A name that was registered with None keeps its persistence.
            setattr(module, leaf, buffer) if hasattr(module, leaf) else module.register_buffer(leaf, buffer)
            self.local.tensors[name], self.local.stages[name] = buffer, [0]
        self.values.load(loader.values(), loader.checkpoint.step)

    def _read_optimizer(self, loader: CheckpointLoader) -> dict[tuple[str, str], Any]:
        """Returns the optimizer's state by weight name and slot."""
        local, replicated = self.local, ReplicatedPieces(self.local)
        settings = {id(p): group for group in self.optimizer.param_groups for p in group["params"]}
        objects, state = {}, dict[tuple[str, str], Any]()
        order = {
            name: index for index, (name, held) in enumerate(local.tensors.items()) if id(held) in settings
        }
        slots = [
            key.removeprefix("optimizer/").rpartition("/")
            for key in loader.reader.entries
            if key.startswith("optimizer/")
        ]
        for _, name, slot in sorted((order[name], name, slot) for name, _, slot in slots if name in order):
            key, held = f"optimizer/{name}/{slot}", local.tensors[name]
            dtype, shape, _ = loader.reader.entries[key]
            group = settings[id(held)]
            if dtype is None:
                objects[key] = name, slot
                continue
            on_host = slot.rpartition(":")[2] == "step" and not (
                group.get("fused") or group.get("capturable")
            )
            device = "cpu" if on_host else local.parallel.device
            is_like_weight = shape == whole_shape(local, name) and not on_host
            if self.offloaded and shape and not on_host:
                like = local_tensor(held) if is_like_weight else torch.empty(shape, device="meta")
                state[name, slot] = self.offloaded.reserve(held, slot, like, dtype)
            elif is_like_weight:
                state[name, slot] = torch.empty_like(held, dtype=dtype)
            else:
                state[name, slot] = torch.empty(shape, dtype=dtype, device=device)
            (replicated.add if is_like_weight else replicated.add_whole)(name, key, state[name, slot])
        loader.load(replicated)
        return state | {objects[key]: value for key, value in loader.read_objects(objects).items()}

    def _read_new_buffers(self, loader: CheckpointLoader) -> dict[str, torch.Tensor]:
        """Reads the buffers that a forward pass registered.

        Only a model without a graph can register any, and such a model has one stage.
        """
        local, buffers = self.local, {}
        for key, (dtype, shape, _) in loader.reader.entries.items():
            if key.startswith("model/") and (name := key.removeprefix("model/")) not in local.stages:
                buffers[name] = torch.empty(shape, dtype=dtype, device=local.parallel.device)
        if not buffers or not local.parallel.plan.runs_module:
            return {}
        replicated = ReplicatedPieces(replace(local, tensors=buffers, stages={name: [0] for name in buffers}))
        for name, buffer in buffers.items():
            replicated.add(name, f"model/{name}", buffer)
        loader.load(replicated)
        return buffers

    def _divided_averages(self, averages: dict[str, torch.Tensor]) -> ReplicatedPieces:
        replicated = ReplicatedPieces(self.local)
        for name in filter(averages.__contains__, self.local.parameters):
            replicated.add(name, f"average/{name}", averages[name])
        return replicated

    def _load_average(self, loader: CheckpointLoader) -> None:
        if self.average is None:
            return
        local = self.local
        self.average.tensors = {
            name: self.average.allocate(name)
            for name in local.parameters
            if f"average/{name}" in loader.reader.entries and local.parallel.stage in local.stages[name]
        }
        loader.load(self._divided_averages(self.average.tensors))

    def _compression_to_save(self) -> ReplicatedPieces:
        local, replicated, state = (
            self.local,
            ReplicatedPieces(self.local),
            self.compression,
        )
        state.average_errors(list(local.parameters.values()), local.parallel)
        for name, weight in local.parameters.items():
            if weight in state.errors:
                replicated.add(name, f"powersgd/{name}/error", state.errors[weight])
                replicated.add_per_tensor_index(name, self._factor_key(name), state.right_factors[weight])
        return replicated

    def _load_compression(self, loader: CheckpointLoader) -> None:
        local, replicated, entries = self.local, ReplicatedPieces(self.local), loader.reader.entries
        errors, factors = dict[torch.Tensor, torch.Tensor](), dict[torch.Tensor, torch.Tensor]()
        for name, weight in local.parameters.items():
            if (key := f"powersgd/{name}/error") in entries and local.parallel.stage in local.stages[name]:
                errors[weight] = torch.empty_like(weight)
                replicated.add(name, key, errors[weight])
                if (key := self._factor_key(name)) in entries:
                    factors[weight] = torch.empty(
                        entries[key].shape, dtype=weight.dtype, device=weight.device
                    )
                    replicated.add_per_tensor_index(name, key, factors[weight])
        loader.load(replicated)
        self.compression.restored, self.compression.right_factors = errors, factors

    def _factor_key(self, name: str) -> str:
        """Returns the key of a weight's PowerSGD factor.

        Each tensor shard compresses its own part, so under another tensor degree the factors start afresh.
        """
        parallel = self.local.parallel
        suffix = f"-{parallel.tensor_rank}-of-{parallel.dims.tensor}" if parallel.dims.tensor > 1 else ""
        return f"powersgd/{name}/factor{suffix}"

    def _buffers_to_save(self) -> list[TensorPiece]:
        """Returns this rank's part of replica 0's buffers, which that replica sends to the others.

        They are always copied, since a forward pass may write to them while the save is under way.
        """
        local, parallel = self.local, self.local.parallel
        buffers = {
            name: tensor.detach()
            for name, tensor in local.tensors.items()
            if not isinstance(tensor, nn.Parameter)
            and is_dense(tensor)
            and local.stages.setdefault(name, [0])[0] == parallel.stage  # A pass may have made it.
        }
        # A buffer may be a cache that has grown, and on each replica to another size.
        shapes: list[Any] = [None] * parallel.dims.devices
        own = {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
        dist.all_gather_object(shapes, None if parallel.gradient_rank else own, parallel.host_group)
        first = shapes[parallel.peer(replica=0, context=0)]
        names, pieces = iter(first), list[TensorPiece]()
        for batch in in_batches(
            torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in first.values()
        ):
            named = {
                name: torch.empty_like(like, device=parallel.device)
                if parallel.gradient_rank
                else buffers[name]
                for like, name in zip(batch, names, strict=False)
            }
            if parallel.dims.gradient_ranks > 1:
                copy_from_first_replica(list(named.values()), parallel)
            replicated = ReplicatedPieces(
                replace(local, tensors=named, stages={name: [parallel.stage] for name in named})
            )
            for name, buffer in named.items():
                replicated.add(name, f"model/{name}", buffer)
            pieces += map(_on_host, replicated.own_part())
        return pieces


def _on_host(piece: TensorPiece) -> TensorPiece:
    return replace(piece, values=piece.values.to("cpu", copy=True, memory_format=torch.contiguous_format))
