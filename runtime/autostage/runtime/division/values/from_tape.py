"""Combines the named values of a model without a graph, by rules that an experiment has checked."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from autostage.runtime.capture.formulas import PassValues, Rule, combined
from autostage.runtime.division.experiment.comparison import Inconclusive
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.model.scalar_tape import Expression, evaluated, leaf_kinds

LeafRules = dict[Any, list[Rule]]
"""The rule of each leaf, for each way of computing a value that gave the whole batch's. It may be empty."""

_RULES: dict[str, tuple[Rule, ...]] = {
    "sum": ("sum", "same"),
    "mean": ("mean",),
    "max": ("max",),
    "min": ("min",),
    "number": ("same", "sum"),
    "other": ("same",),
}
"""The rules that a kind of leaf may follow, the likelier first. A sum of weights is equal in all passes."""
_SAMPLES, _TOLERANCE = 8, 1e-4


def find_rules(experiment: DivisionExperiment) -> dict[str, LeafRules]:
    """Returns the rules of the values that the loss gave for a few samples, whole and in every part."""
    try:
        whole, *parts = experiment.record_values(_SAMPLES)
    except Inconclusive:
        return {}
    found: dict[str, LeafRules] = {}
    for name, expressions in whole.expressions.items():
        if expressions and len(parts) > 1 and all(name in part.expressions for part in parts):
            tried = {
                key: _rules(expressions[key], parts, name, key) for key in _common([whole, *parts], name)
            }
            found[name] = {key: rules for key, rules in tried.items() if rules}
    return found


def value_of(name: str, passes: Sequence[PassValues], known: Mapping[str, LeafRules]) -> float:
    """Returns the value over those passes that have it, or NaN if it cannot be told."""
    passes, results = [each for each in passes if name in each.expressions], {}
    samples = [each.samples for each in passes]
    for key in _common(passes, name):
        form, columns = passes[0].expressions[name][key].form, _columns(passes, name, key)
        rules = known[name].get(key) if name in known else _likely_rules(leaf_kinds(form), columns, samples)
        with suppress(ValueError):
            if rules:
                leaves = (combined(*pair, samples) for pair in zip(rules, columns, strict=True))
                results[key] = float(evaluated(form, leaves))
    plain = results.pop(("number",), math.nan)
    first, *others = [result for result in results.values() if not math.isnan(result)] or [plain]
    return first if all(math.isclose(first, other, rel_tol=1e-6) for other in others) else math.nan


def _common(passes: Sequence[PassValues], name: str) -> list[Any]:
    first, *others = (each.expressions[name] for each in passes)
    return [key for key in first if all(key in other for other in others)]


def _columns(passes: Sequence[PassValues], name: str, key: Any) -> list[list[float]]:
    """Returns, for each leaf, its number in every pass."""
    rows = (each.expressions[name][key].leaves for each in passes)
    return [[_number(leaf) for leaf in column] for column in zip(*rows, strict=True)]


def _number(leaf: Any) -> float:
    return float(leaf.item() if hasattr(leaf, "item") else leaf)


def _rules(whole: Expression, parts: Sequence[PassValues], name: str, key: Any) -> list[Rule] | None:
    rules, samples = [], [part.samples for part in parts]
    for kind, leaf, column in zip(
        leaf_kinds(whole.form), whole.leaves, _columns(parts, name, key), strict=True
    ):
        holding = [rule for rule in _RULES[kind] if _gives(_number(leaf), rule, column, samples)]
        if not holding:
            return None
        rules.append(holding[0])
    return rules


def _gives(whole: float, rule: Rule, column: list[float], samples: list[int]) -> bool:
    try:
        return abs(combined(rule, column, samples) - whole) <= _TOLERANCE * max(map(abs, [whole, *column]))
    except ValueError:
        return False


def _likely_rules(kinds: list[str], columns: list[list[float]], samples: list[int]) -> list[Rule] | None:
    """Returns the rules for a value that the experiment did not meet, or None if they are in doubt."""
    rules = [_RULES[kind][0] for kind in kinds]
    for at, column in enumerate(columns):
        multiples = {number / count for number, count in zip(column, samples, strict=True)}
        if kinds[at] == "number" and len(multiples) == 1 and (multiple := multiples.pop()) >= 1:
            if multiple == 1 and max(samples) > 1:
                rules[at] = "sum"
            elif multiple.is_integer() and "sum" in kinds:
                return None  # It may be a constant, or count the pass's tokens.
    return rules
