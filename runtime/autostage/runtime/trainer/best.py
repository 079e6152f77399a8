"""Compares evaluations, for `training.keepBest`."""

import math
from collections.abc import Mapping

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest
from autostage.runtime.output.checkpoints import BestEvaluation


def best_after(
    rule: KeepBest, before: BestEvaluation | None, step: int, values: Mapping[str, float]
) -> BestEvaluation | None:
    """Returns the best evaluation once `values` are counted. A tie, or a value that is not finite, loses."""
    metric, mode = rule.metric if rule.metric in values else f"eval_{rule.metric}", rule.mode or "min"
    if metric not in values:
        raise UserError(
            f"training.keepBest.metric is {rule.metric!r}, and the evaluation has only {', '.join(values)}; "
            "name one of those and run again",
            "InvalidEntrypoint",
        )
    if before and (before.metric, before.mode) != (metric, mode):  # The job has changed its rule.
        before = None
    value, sign = values[metric], 1 if mode == "min" else -1
    if math.isfinite(value) and (before is None or sign * value < sign * before.value):
        return BestEvaluation(metric=metric, mode=mode, step=step, value=value)
    return before and before.model_copy(update={"misses": before.misses + 1})


def is_out_of_patience(rule: KeepBest, best: BestEvaluation | None) -> bool:
    return bool(rule.patience and best and best.misses >= rule.patience)
