import math

import pytest

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest
from autostage.runtime.trainer.best import best_after, is_out_of_patience


def after(values, rule, best=None):
    for step, value in enumerate(values, 1):
        best = best_after(rule, best, step, {"eval_loss": value, "eval_accuracy": value})
    return best


@pytest.mark.parametrize(
    ("values", "rule", "step", "stops"),
    [
        ([3, 1, 2, 1], KeepBest(patience=2), 2, True),
        ([3, 1, 2, 0], KeepBest(patience=2), 4, False),
        ([math.nan, 5, -math.inf], KeepBest(patience=1), 2, True),
        ([1, 3, 2], KeepBest(metric="accuracy", mode="max"), 2, False),
    ],
)
def test_the_first_best_finite_value_wins(values, rule, step, stops):
    best = after(values, rule)
    assert (best.step, is_out_of_patience(rule, best)) == (step, stops)


def test_a_changed_rule_starts_afresh():
    assert after([7], KeepBest(metric="eval_accuracy", mode="min"), after([1], KeepBest())).value == 7


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(UserError, match="has only eval_loss, eval_accuracy"):
        after([1], KeepBest(metric="f1", mode="max"))
