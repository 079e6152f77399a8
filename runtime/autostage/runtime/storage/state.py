"""Training state under plan-independent keys, to and from `torch.distributed.checkpoint`.

model/<name>              a parameter or buffer, whole
optimizer/<name>/<key>    the optimizer's state for that parameter
values                    see `PythonValues`
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from autostage.runtime.parallel.share import Share, local_values
from autostage.runtime.storage.pieces import assemble, localise, saved_names
from autostage.runtime.storage.python_values import PythonValues

_LOAD_BATCH_BYTES = 2**26


@dataclass
class TrainingState:
    share: Share
    optimizer: torch.optim.Optimizer
    values: PythonValues

    def to_save(self) -> dict[str, Any]:
        """This rank's part. Tensors are the live ones wherever no gathering is needed."""
        share = self.share
        items: dict[str, Any] = {}
        for name in saved_names(share):
            tensor = share.tensors[name]
            slots = {f"optimizer/{name}/{key}": v for key, v in self.optimizer.state.get(tensor, {}).items()}
            for key, value in {f"model/{name}": tensor, **slots}.items():
                if isinstance(value, torch.Tensor) and value.is_sparse:  # a sparse gradient's momentum
                    value = value.to_dense()
                if isinstance(value, torch.Tensor) and name in share.splits:
                    value = assemble(share, name, value).cpu()
                elif isinstance(value, torch.Tensor):
                    # A forward pass may write to buffers while the save is under way.
                    value = value.detach() if isinstance(tensor, nn.Parameter) else value.clone()
                if share.groups.leads_stage or (isinstance(value, DTensor) and share.groups.shard == 0):
                    items[key] = value if isinstance(value, torch.Tensor) else (value,)
        if share.groups.rank == 0:
            items["values"] = self.values.dump()
        return items

    def weights_are_finite(self) -> bool:
        weights = (local_values(parameter) for parameter in self.share.parameters.values())
        # Unlike isfinite(), the extremes need no tensor as large as the weight.
        ends = (torch.stack(torch.aminmax(w)) for w in weights if w.numel() and w.is_floating_point())
        return all(bool(pair.isfinite().all()) for pair in ends)

    def load(self, path: Path, step: int) -> None:
        """Each rank reads what it holds, without its peers."""
        stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        batch: dict[str, Any] = {}
        appliers: dict[str, Callable[[Any], None]] = {}
        for key, target, apply in self._targets(stored, step):
            batch[key], appliers[key] = target, apply
            if sum(t.nbytes for t in batch.values() if isinstance(t, torch.Tensor)) > _LOAD_BATCH_BYTES:
                _read(path, batch, appliers)
        _read(path, batch, appliers)

    def _targets(self, stored: dict[str, Any], step: int) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
        """For each stored item of ours: its key, where to read it into, and what to do with it then."""
        for key, entry in stored.items():
            section, _, rest = key.partition("/")
            name, _, slot = rest.rpartition("/") if section == "optimizer" else (rest, "", "")
            if name not in self.share.tensors and section != "values":
                continue
            size = getattr(entry, "size", None)
            target = None if size is None else torch.empty(size, dtype=entry.properties.dtype)
            if section == "values":
                yield key, target, partial(self.values.load, step=step)
            else:
                yield key, target, partial(self._restore, name, slot)

    def _restore(self, name: str, slot: str, value: Any) -> None:
        share, held = self.share, self.share.tensors[name]
        if not slot and not isinstance(held, nn.Parameter):
            held.data = value.to(held.device)  # A buffer may be a cache that has grown.
            return
        if not slot:
            with torch.no_grad():
                held.copy_(localise(share, name, value))
            return
        if not isinstance(value, torch.Tensor):
            (value,) = value
        elif slot == "step":
            group = next((g for g in self.optimizer.param_groups if any(p is held for p in g["params"])), {})
            value = value.to(held.device) if group.get("fused") or group.get("capturable") else value
        else:
            value = localise(share, name, value) if value.ndim == held.ndim else value.to(held.device)
        if any(parameter is held for group in self.optimizer.param_groups for parameter in group["params"]):
            self.optimizer.state[held][slot] = value


def _read(path: Path, batch: dict[str, Any], appliers: dict[str, Callable[[Any], None]]) -> None:
    with warnings.catch_warnings(action="ignore"):
        dcp.load(batch, checkpoint_id=path, no_dist=True)
    for key in list(batch):
        appliers.pop(key)(batch.pop(key))
