"""Each step's values, on their way to metrics.jsonl and to `Training.on_metrics`."""

import inspect
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from autostage.runtime.data.batch import Batch
from autostage.runtime.data.single_process import as_one_process
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user

_OUR_NAMES = {
    *("step", "loss", "seconds", "learning_rate", "grad_norm", "epoch"),
    *("samples_per_second", "tokens_per_second", "eval_loss"),
}


class StepLog:
    """Rank 0's record of the latest step. Values that are not finite are left out, as JSON has none."""

    def __init__(self, training: Training, folder: OutputFolder | None) -> None:
        self._on_metrics, self._folder = training.on_metrics, folder
        self.step, self.values = 0, dict[str, float]()

    def resume(self, records: Iterable[Mapping[str, float]], step: int, was_reported: bool) -> None:
        """Takes up the line of the step that the checkpoint holds.

        An `on_metrics` with a method `replay` gets there the steps that earlier attempts have reported.
        """
        replay = self._on_metrics and getattr(inspect.unwrap(self._on_metrics), "replay", None)
        for record in records:
            values = dict(record)
            number = int(values.pop("step"))
            if number == step:
                self.step, self.values = step, dict(values)
            if replay and (number < step or was_reported):
                with blame_user("Training.on_metrics"), as_one_process():
                    replay(number, values)

    def trained(self, step: int, ours: Mapping[str, float | None], named: Mapping[str, float]) -> None:
        """Starts a step's record. A value of the loss's that has one of our names gets the prefix train_."""
        theirs = {f"train_{name}" if name in _OUR_NAMES else name: value for name, value in named.items()}
        self.step, self.values = step, finite({**ours, **theirs})
        if self._folder:
            self._folder.log({"step": step, **self.values})

    def evaluated(self, step: int, values: Mapping[str, float]) -> None:
        self.values |= finite(values)
        if self._folder:
            self._folder.add_to_record(step, **finite(values))

    def call_back(self, step: int) -> bool:
        """Gives the finished record to `Training.on_metrics`, and returns whether that ends training."""
        if self._on_metrics is None:
            return False
        with blame_user("Training.on_metrics"), as_one_process():
            answer = self._on_metrics(step, dict(self.values))
            # Not any true value: a lambda that writes to a file returns a count.
            is_bool = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool
            return is_bool and bool(answer)


def finite(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def count_tokens(microbatches: Iterable[Batch]) -> int:
    """Counts the `input_ids` of batches that have them, without those that an `attention_mask` hides."""
    tokens = 0
    for batch in microbatches:
        tensors = dict(zip(batch.paths, batch.tensors, strict=True))
        if (ids := tensors.get("batch['input_ids']")) is not None:
            mask = tensors.get("batch['attention_mask']")
            tokens += (
                int(mask.count_nonzero()) if mask is not None and mask.shape == ids.shape else ids.numel()
            )
    return tokens
