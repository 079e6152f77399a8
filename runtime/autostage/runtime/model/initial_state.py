"""Builds a rank's model and gives its tensors their initial values."""

from collections.abc import Callable, Iterable, Mapping

import torch

from autostage.runtime.capture.tensor_blocks import Split
from autostage.runtime.model.hollow import build_share, build_skeleton, build_whole, is_hollow
from autostage.runtime.model.weights import WeightFiles, model_identity, state_tensors
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.share import Share
from autostage.runtime.storage.pieces import take_shard
from autostage.runtime.training import Training


class InitialState:
    """An engine calls `allocate` for the tensors that it holds, shards them, and then calls `fill`."""

    def __init__(
        self,
        training: Training,
        seed: int,
        groups: Groups,
        tick: Callable[[], None] = lambda: None,
        checkpoint: None = None,
    ) -> None:
        self._training, self._seed, self._groups = training, seed, groups
        whole = len(groups.plan.stages) == groups.plan.tensor == 1 and training.weights is None
        self._skeleton = None if whole else build_skeleton(training.model, seed)
        self.model = self._skeleton.model if self._skeleton else build_whole(training.model, seed)
        self.identity = model_identity(self.model)
        self._tensors = state_tensors(self.model)
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}

    def allocate(self, tensors: Iterable[torch.Tensor], splits: Mapping[str, Split] = {}) -> None:
        """Changes the tensors in place, so that ties, hooks and the traced program still refer to them."""
        groups, names = self._groups, [self._names.pop(id(t)) for t in tensors if id(t) in self._names]
        training, model, built = self._training, self.model, {}
        files = WeightFiles(training.weights, model, names) if training.weights is not None else None
        wanted = [name for name in names if files is None or name not in files]
        if self._skeleton and (
            not files or files.missing or any(is_hollow(self._tensors[n]) for n in wanted)
        ):
            parameters = [name for name in wanted if name in dict(model.named_parameters())]
            share = build_share(training.model, self._seed, self._skeleton, parameters)
            built = {name: tensor.data for name, tensor in state_tensors(share).items() if name in wanted}
            for module, source in zip(model.modules(), share.modules(), strict=True):
                plain = {k: v for k, v in vars(source).items() if type(v) is torch.Tensor and v.is_leaf}
                vars(module).update(plain)
        for name in names:
            tensor = self._tensors[name]
            value = files.read(name) if files and name in files else built.pop(name, tensor.data)
            if name in splits:
                value = take_shard(value, splits[name], groups.shard, groups.plan.tensor)
            tensor.data = value.to(groups.device, tensor.dtype)

    def fill(self, share: Share) -> None:
        """Every rank calls this, once its tensors are sharded."""
