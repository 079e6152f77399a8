"""Parses a sweep's lists of values from the command line, by the YAML rules of a manifest."""

import re
from itertools import product
from math import prod
from typing import Any

import yaml

from autostage.api.errors import UserError
from autostage.api.manifests.yaml_files import parse_value

MAX_POINTS = 1000


def counts(flag: str, text: str | None, most: int) -> list[int]:
    """Returns the whole numbers in `text` in rising order, or none if the flag is unset."""
    values = [] if text is None else _values(flag, text)
    for value in values:
        if type(value) is not int or not 1 <= value <= most:
            raise UserError(
                f"{flag} {text:.80}: {value!s:.40} is not a whole number from 1 to {most:,}; "
                "give a list such as 2,4,8"
            )
    return sorted(set(values))


def variants(params: list[str]) -> list[dict[str, Any]]:
    """Returns every combination of the --param flags' values."""
    axes = [_axis(text) for text in params]
    names = [name for axis in axes for name in axis[0]]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--param {twice} is given twice; list all its values once, as in {twice}=1,2")
    check_size(prod(map(len, axes)))
    return [{name: value for part in parts for name, value in part.items()} for parts in product(*axes)]


def check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise UserError(
            f"the sweep has {points:,} points, over the limit of {MAX_POINTS:,}; list fewer values"
        )


def _axis(text: str) -> list[dict[str, Any]]:
    left, equals, right = text.partition("=")
    names = [name.strip() for name in left.split(",")]
    if not equals or not all(names) or len(set(names)) < len(names):
        raise UserError(f"--param {text:.80}: expected NAME=VALUES, each name once; write it as layers=4,8")
    values = _values(f"--param {left}", right)
    rows = values if len(names) > 1 else [[value] for value in values]
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        raise UserError(
            f"--param {text:.80}: {len(names)} names need lists of {len(names)} values; "
            "write it as 'layers,width=[4,128],[8,256]'"
        )
    distinct = {repr(row): row for row in rows}.values()
    return [dict(zip(names, row, strict=True)) for row in distinct]


def _values(flag: str, text: str) -> list[Any]:
    if re.fullmatch(r"[\d, ]+", text) and (grouped := re.search(r"\d+,0\d\d\b", text)):
        # Else 1,024 would be 1 and, in octal, 20.
        raise UserError(f"{flag}: commas separate values, so write {grouped[0]} without one")
    remedy = "separate values with commas, and put text that has commas or brackets in quotes"
    try:
        values = parse_value(f"[{text}\n]")
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "it is not plain text"
        raise UserError(f"{flag}: {text!r:.80} cannot be read ({problem}); {remedy}") from None
    if not values:
        raise UserError(f"{flag} has no values; {remedy}")
    return values
