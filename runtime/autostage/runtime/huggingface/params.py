"""Checks and converts `spec.params`, in which 0.0 may arrive as 0 and 2e-4 as a string."""

import os
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from importlib.util import find_spec
from typing import Annotated, Any, ParamSpec

from pydantic import BeforeValidator, Field, ValidationError, validate_call

from autostage.api.errors import UserError
from autostage.runtime.training import Training

_Params = ParamSpec("_Params")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Number = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_bool), Field(ge=0)]
NameOrPath = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]


def recipe(function: Callable[_Params, Training]) -> Callable[_Params, Training]:
    """Makes an entrypoint that converts its arguments as their annotations say."""
    validated = validate_call(function)

    @wraps(function)
    def entrypoint(*args: _Params.args, **kwargs: _Params.kwargs) -> Training:
        require("transformers")
        try:
            return validated(*args, **kwargs)
        except ValidationError as error:
            raise invalid_value(error) from None

    return entrypoint


def require(library: str) -> None:
    if find_spec(library) is None:
        raise UserError(
            f"this entrypoint needs {library}; install autostage with its `transformers` extra",
            "InvalidEntrypoint",
        )


def invalid(field: str, problem: str) -> UserError:
    return UserError(f"spec.params.{field}{problem}", "InvalidEntrypoint")


def invalid_value(error: ValidationError, *within: str) -> UserError:
    first = error.errors()[0]
    field = ".".join(map(str, (*within, *first["loc"][:1])))
    problem = first["msg"].removeprefix("Value error, ").replace("Input", "it")
    if first["type"] == "string_type" and type(first["input"]) in (int, float):
        problem += ", so put it in quotes"
    return invalid(field, f" is {first['input']!r:.80}; {problem}")


def suggestion(name: str, known: list[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, if any is near."""
    near = [other for other in known if other.endswith(f"_{name}")] or get_close_matches(name, known, 1)
    return f"; did you mean {near[0]!r}?" if near else ""
