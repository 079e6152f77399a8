"""Keeps a library's large objects out of the runtime's searches through what the user's code can reach.

A scheduler's lambda that reads `self.hparams` would else seem to reach every weight, which rules out plans.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any


def unreachable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls this one. The searches do not open objects of the standard library."""
    hidden = ContextVar("function", default=function)
    return lambda *args, **kwargs: hidden.get()(*args, **kwargs)


def call_unreachably(owner: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method with a weak proxy as `self`, so that its closures hold only that."""
    if method in vars(owner) or not isinstance(bound := getattr(owner, method), MethodType):
        return getattr(owner, method)(*args, **kwargs)
    return bound.__func__(weakref.proxy(owner), *args, **kwargs)


def release(scheduler: Any, owner: Any) -> None:
    """Does the same for a scheduler that was given a method of `owner` as its function."""
    for inner in getattr(scheduler, "_schedulers", ()):
        release(inner, owner)
    functions = getattr(scheduler, "lr_lambdas", [])
    for index, function in enumerate(functions):
        if isinstance(function, MethodType) and function.__self__ is owner:
            functions[index] = MethodType(function.__func__, weakref.proxy(owner))
