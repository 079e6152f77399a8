"""Finds the objects that a piece of the user's code can reach, without running it."""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from autostage.runtime.user_code.frames import is_installed, is_user_file

_MAX_ITEMS = 1024
"""How many items of one container are visited. A longer one holds samples, which are all alike."""
_MAX_OBJECTS = 50_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = (dict, list, tuple, set, frozenset, deque)

_job_package: str | None = None


class ReachableObject(NamedTuple):
    """An object that `reachable` found."""

    value: Any
    own: bool
    """Whether the job's own code makes or holds it, rather than the inside of a library."""


def name_job_package(entrypoint: str) -> None:
    """Marks the entrypoint's package as the job's own code, even if it is installed."""
    global _job_package
    _job_package = entrypoint.partition(":")[0].partition(".")[0]


def is_job_module(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of the job's own modules."""
    file, package = namespace.get("__file__") or "<", str(namespace.get("__name__")).partition(".")[0]
    return is_user_file(file) and (not is_installed(file) or package == _job_package)


def namespace_of(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def reachable(
    roots: Iterable[Any], stop: Callable[[Any], bool] = lambda _: False
) -> Iterator[ReachableObject]:
    """Yields the objects that the roots refer to, directly or not.

    It follows attributes, containers, closures, methods and the globals that the job's own code names.

    The nearest come first. A value for which `stop` holds is given, but not opened.
    """
    pending, seen = deque(ReachableObject(root, True) for root in roots), dict[int, Any]()
    while pending:
        value, own = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield ReachableObject(value, own)
        if len(seen) + len(pending) < _MAX_OBJECTS or not isinstance(value, CONTAINERS):
            parts, own = ((), own) if stop(value) else _parts(value, own)
            pending.extend(ReachableObject(part, own) for part in parts if type(part) not in _ATOMS)


def _parts(value: Any, own: bool) -> tuple[Iterable[Any], bool]:
    kind = type(value)  # isinstance would wake a lazy proxy.
    if kind is FunctionType:
        own = is_job_module(value.__globals__)
        held = [*(value.__closure__ or ()), *(value.__defaults__ or ()), value.__kwdefaults__]
        return [*held, *vars(value).values(), *(_globals_of(value) if own else ())], own
    if kind is CellType:
        with suppress(ValueError):
            return [value.cell_contents], own
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)], own
    if issubclass(kind, partial):
        return [value.func, value.args, value.keywords], own
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__], own
    if issubclass(kind, type):
        is_user_class = is_user_file(namespace_of(value).get("__file__") or "<")
        return [*vars(value).values(), *value.__bases__] if is_user_class else (), is_job_module(
            namespace_of(value)
        )
    if issubclass(kind, CONTAINERS):
        items = islice(dict.values(value) if issubclass(kind, dict) else value, _MAX_ITEMS)
        return [*items, *_attributes(value)], own
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if issubclass(kind, ModuleType) or (is_standard and kind is not SimpleNamespace):
        return (), own
    return [*_attributes(value), kind], own if is_standard else is_job_module(namespace_of(kind))


def instance_dict(value: Any) -> dict[str, Any] | None:
    """Returns the object's `__dict__`, if it has one. Unlike `vars`, it runs no `__getattr__` of a proxy."""
    with suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
    return None


def _attributes(value: Any) -> Iterator[Any]:
    yield from list((instance_dict(value) or {}).values())
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            yield slot.__get__(value)


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _globals_of(function: FunctionType) -> Iterator[Any]:
    for code in codes_in(function.__code__):
        for name in global_names(code):
            yield (value := function.__globals__.get(name))
            if isinstance(value, ModuleType) and is_user_file(vars(value).get("__file__") or "<"):
                named = map(vars(value).get, code.co_names)
                yield from (
                    each for each in named if is_job_module(vars(value)) or type(each) is FunctionType
                )


def user_codes(roots: Iterable[Any], stop: Callable[[Any], bool] = lambda _: False) -> Iterator[CodeType]:
    """Yields the code objects that the roots can reach, of the user's code and the libraries it calls."""
    for value, _ in reachable(roots, stop):
        code = value.__code__ if type(value) is FunctionType else None
        code = value.gi_code if type(value) is GeneratorType else code
        if code and is_user_file(code.co_filename):
            yield from codes_in(code)


def job_codes(roots: Iterable[Any]) -> Iterator[CodeType]:
    """Yields the code objects that the roots can reach, of the job's own modules only."""
    for value, _ in reachable(roots):
        if type(value) is FunctionType and is_job_module(value.__globals__):
            yield from codes_in(value.__code__)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yields a code object, and those of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@lru_cache(maxsize=4096)
def global_names(code: CodeType, opcode: str = "LOAD_GLOBAL") -> list[str]:
    return [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == opcode]
