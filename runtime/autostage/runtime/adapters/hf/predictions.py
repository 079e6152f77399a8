"""Carries predictions and labels from the evaluation's passes to a Trainer's `compute_metrics`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import EvalPrediction

from autostage.runtime.adapters.common.refusal import refused


def prediction_rows(trainer: Any, batch: Any, predictions: Any, labels: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors under names that say how they were nested."""
    if trainer.preprocess_logits_for_metrics is not None:
        predictions = trainer.preprocess_logits_for_metrics(predictions, labels)
    parts = {"predictions": predictions, "label_ids": labels}
    if "inputs" in trainer.args.include_for_metrics:
        parts["inputs"] = batch[getattr(trainer.model, "main_input_name", "input_ids")]
    return {path: tensor for name, part in parts.items() for path, tensor in _flattened(name, part).items()}


def _flattened(path: str, value: Any) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {path: value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {
        inner: tensor for key, item in items for inner, tensor in _flattened(f"{path}/{key}", item).items()
    }


def _nested(path: str, rows: Mapping[str, Any]) -> Any:
    if path in rows:
        return rows[path]
    keys = dict.fromkeys(name[len(path) + 1 :].split("/")[0] for name in rows if name.startswith(f"{path}/"))
    if all(key.isdigit() for key in keys):
        return tuple(_nested(f"{path}/{key}", rows) for key in sorted(keys, key=int)) or None
    return {key: _nested(f"{path}/{key}", rows) for key in keys}


def metrics_function(trainer: Any) -> Callable[[dict[str, torch.Tensor]], Mapping[str, float]]:
    """Returns `Training.compute_metrics`."""
    args, compute = trainer.args, trainer.compute_metrics
    if getattr(args, "predict_with_generate", False):
        raise refused("predict_with_generate", "turn it off, and generate from model/ when the job has ended")
    if any(kind.__name__ in ("DPOTrainer", "RewardTrainer") for kind in type(trainer).__mro__):
        raise refused(f"compute_metrics in {type(trainer).__name__}", "its own metrics are logged")
    if "loss" in args.include_for_metrics:
        raise refused("include_for_metrics=['loss']", "compute it from the predictions; eval_loss is logged")

    def compute_metrics(rows: dict[str, torch.Tensor]) -> Mapping[str, float]:
        given: dict[str, Any] = rows
        if not args.batch_eval_metrics:
            given = {n: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for n, t in rows.items()}
        prediction = EvalPrediction(**{n: _nested(n, given) for n in ("predictions", "label_ids", "inputs")})
        return compute(prediction, compute_result=True) if args.batch_eval_metrics else compute(prediction)

    return compute_metrics
