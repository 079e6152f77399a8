"""Validates a document against a model, and explains each mistake to the person who wrote it."""

import difflib
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from autostage.api.errors import UserError

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[str | int, ...]

_MAX_PROBLEMS = 5
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
}


def validate(model: type[Model], document: Any, at: Location = ()) -> Model:
    """Accepts only camelCase keys, as the cluster does. `at` is the document's path within its file."""
    try:
        return model.model_validate(document, by_name=False)
    except ValidationError as failure:
        errors = failure.errors()
    meant = {_meant(model, error["loc"]) for error in errors if error["type"] == "extra_forbidden"}
    problems = [
        f"{_dotted((*at, *error['loc']))}: {_describe(model, error, at)}".removeprefix(": ")
        for error in errors
        if not (error["type"] == "missing" and error["loc"] in meant)
    ]
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    raise UserError("\n".join(problems))


def closest(word: str, choices: Sequence[str]) -> str | None:
    """Returns the choice that `word` is probably a misspelling of."""
    spellings = {choice.lower(): choice for choice in choices}
    plain = unicodedata.normalize("NFKC", word).lower().replace("_", "")
    matches = difflib.get_close_matches(plain, spellings, n=1, cutoff=0.7)
    return spellings[matches[0]] if matches else None


def _describe(model: type[BaseModel], error: ErrorDetails, at: Location) -> str:
    kind, location, value, context = error["type"], error["loc"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        meant = _meant(model, location)
        if meant is None:
            return f"unknown field; the fields here are {', '.join(_fields_at(model, location[:-1]))}"
        suggestion = meant[-1] if meant[:-1] == location[:-1] else _dotted((*at, *meant))
        return f"unknown field; did you mean {suggestion}?"
    if kind == "missing":
        return "is required; add it"
    if kind == "value_error":
        return str(context["error"])
    shown = f"{json.dumps(value, ensure_ascii=False, default=str):.80}"
    if kind == "literal_error":
        choices = context["expected"].split("'")[1::2]
        guess = closest(str(value), choices)
        remedy = f"did you mean {guess}?" if guess else f"use {' or '.join(choices)}"
        return f"{shown} is not allowed; {remedy}"
    if kind == "string_pattern_mismatch":
        if location[-1] == "entrypoint":
            return f"{shown} is not of the form module:function; for job() in train.py write train:job"
        return f"{shown} is not a valid name; use a-z, 0-9, - and ., with a letter or digit at each end"
    if kind == "string_too_long":
        return f"has {len(value)} characters; shorten it to {context['max_length']}"
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind]}, not {shown}{_quoting_hint(kind, value)}"
    return f"{error['msg'].replace('Input should', 'must').replace('String should', 'must')}, not {shown}"


def _quoting_hint(kind: str, value: Any) -> str:
    if kind == "string_type" and isinstance(value, int | float):
        return "; put it in quotes"
    if kind in ("int_type", "float_type", "bool_type") and isinstance(value, str):
        return "; write it without quotes" if kind == "bool_type" else "; write plain digits, without quotes"
    return ""


def _meant(model: type[BaseModel], location: Location) -> Location | None:
    """Returns the field that an unknown one was meant to be: misspelt, or in the wrong section."""
    name, parent = str(location[-1]), location[:-1]
    elsewhere = [path for path in _paths(model) if path[-1] == name]
    if len(elsewhere) == 1:
        return elsewhere[0]
    guess = closest(name, list(_fields_at(model, parent)))
    return (*parent, guess) if guess else None


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return next((fields for part in get_args(annotation) if (fields := _fields(part))), {})


def _fields_at(model: type[BaseModel], location: Location) -> dict[str, Any]:
    fields = _fields(model)
    for part in location:
        if isinstance(part, str):
            fields = _fields(fields.get(part))
    return fields


def _paths(annotation: Any) -> Iterator[Location]:
    for name, inner in _fields(annotation).items():
        yield (name,)
        yield from ((name, *path) for path in _paths(inner))


def _dotted(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in location).lstrip(".")
