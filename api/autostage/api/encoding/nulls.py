"""Reads null as unset, as the API server does."""

from typing import Any


def without_nulls(value: Any) -> Any:
    """Returns a copy of JSON data without the keys whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
