"""What `sft` and `dpo` share: the model that trains, its optimizer, and the logits that their losses read."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.checkpoint.models.layout import FixedFiles
from autostage.runtime.huggingface.lora import LoraAdapter
from autostage.runtime.huggingface.optimization import RateSchedule, decay_groups
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.training import Training


@dataclass
class FineTuning:
    """The parts of a `Training` that depend on the manifest's `training` as well as on its `params`."""

    pretrained: PretrainedFolder
    adapter: LoraAdapter | None
    optimizer: Callable[[Iterable[Any]], torch.optim.Optimizer]
    schedule: RateSchedule
    _steps: int = 1

    def model(self) -> Any:
        return self.adapter.build(self.pretrained) if self.adapter else self.pretrained.build_trained()

    def training(self, model: Callable[[], torch.nn.Module], **fields: Any) -> Training:
        return Training(
            model=model,
            optimizer=lambda named: self.optimizer(decay_groups(named)),
            scheduler=lambda optimizer: self.schedule.build(optimizer, self._steps),
            weights=self.pretrained.path,
            on_save=FixedFiles(self.pretrained.save_beside),
            configure=self._configure,
            **fields,
        )

    def _configure(self, settings: TrainingSettings) -> None:
        self._steps = settings.last_step
        self.pretrained.configure(settings)


def forward(model: Any, batch: dict[str, torch.Tensor], **inputs: Any) -> Any:
    """Runs the model on a batch of `PaddingCollator`. The result has a row of logits for each label.

    Padding follows a row's tokens, which never attend to it, so no mask keeps the fastest kernel out.
    """
    inputs |= {name: batch[name] for name in ("position_ids", "logits_to_keep") if name in batch}
    with _GatherWithAnySize() if torch.compiler.is_exporting() else nullcontext():
        return model(input_ids=batch["input_ids"], use_cache=False, **inputs)


class _GatherWithAnySize(TorchFunctionMode):
    """Traces the choice of `logits_to_keep` as a `gather`, since `take_along_dim` would fix every size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.take_along_dim and kwargs == {"dim": 1} and args[0].ndim == 3:
            states, positions = args
            return states.gather(1, positions.expand(-1, -1, states.shape[2]))
        return func(*args, **(kwargs or {}))
