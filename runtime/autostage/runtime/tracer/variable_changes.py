"""Refuses a change that code which runs in one process only makes to a variable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.torch_private import version_of
from autostage.runtime.tracer.read_variables import Variable


@contextmanager
def refusing_changes(variables: Iterable[Variable], message: Callable[[str], str]) -> Iterator[None]:
    """`message` gets the name of the first variable that has changed."""
    before = [(variable, value := variable.now(), _state(value)) for variable in variables]
    yield
    for variable, _, state in before:  # The old value is kept, so that no new one gets its id.
        if _state(variable.now()) != state:
            raise UserError(message(variable.name[:100]), "InvalidEntrypoint")


def _state(value: Any) -> Any:
    """Returns what differs once the value is replaced or changed. It does not wait for a GPU."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return id(value), value.is_inference() or version_of(value), value.requires_grad
    if issubclass(kind, Number | str):
        return str(value)
    return id(value), issubclass(kind, list) and len(value)
