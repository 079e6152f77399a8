"""Points what the user's code kept from a call of its model factory at the model that is trained.

A plain script builds its model once, and a hook may then reach it through a closure or a global. A rank
calls the factory several times, to trace it and to draw weights, so that reference may be to another copy.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType
from typing import Any

from torch import nn

from autostage.runtime.user_code.references import reachable

_NAME = "_autostage_name"
_modules: list[tuple[str, weakref.ref[nn.Module]]] = []


def remember(model: Any) -> Any:
    """Records a model that the factory built, so that `relink` can recognise its parts later."""
    if isinstance(model, nn.Module):
        _modules[:] = [(name, module) for name, module in _modules if module() is not None]
        _modules.extend((name, weakref.ref(module)) for name, module in model.named_modules())
        for name, parameter in model.named_parameters():
            # torch cannot swap a tensor that has a weak reference. A copy gets the mark too, but not the id.
            vars(parameter)[_NAME] = name, id(parameter)
    return model


def built_modules() -> list[nn.Module]:
    """Returns the live modules of every model that the factory has built in this process."""
    return [module for _, reference in _modules if (module := reference()) is not None]


def relink(roots: Iterable[Any], model: nn.Module) -> None:
    """Points the roots' references to earlier copies of the model at `model`.

    A stale module then shares the attributes of its counterpart, and a stale parameter is replaced.
    """
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    names = {id(module()): name for name, module in _modules}

    def current(value: Any) -> Any:
        name, identity = vars(value).get(_NAME, ("", 0)) if type(value) is nn.Parameter else ("", 0)
        return parameters.get(name, value) if identity == id(value) else value

    for value, own in list(reachable(roots, stop=lambda value: id(value) in names)):
        if issubclass(type(value), nn.Module) and id(value) in names:
            _share_attributes(value, modules.get(names[id(value)]))
        elif own and type(value) is list:
            value[:] = map(current, value)
        elif own and type(value) is dict:
            value.update({key: current(item) for key, item in value.items()})
        elif own and type(value) is CellType:
            with suppress(ValueError):
                value.cell_contents = current(value.cell_contents)


@contextmanager
def relinking_copies(model: nn.Module, factory: Callable[[], nn.Module]) -> Iterator[Callable[[], nn.Module]]:
    """Yields the factory, for building temporary copies of `model`. On exit the last copy is relinked to it.

    A factory may remember the model that it built last, as for an optimizer's hook that averages its weights.
    Unlike `relink`, this needs no path to that reference.
    """
    built: list[nn.Module] = []

    def remembered() -> nn.Module:
        built[:] = [factory()]
        return built[0]

    yield remembered
    modules = dict(model.named_modules())
    for path, module in list(built.pop().named_modules()) if built else ():
        _share_attributes(module, modules.get(path))


def _share_attributes(stale: nn.Module, live: nn.Module | None) -> None:
    if live is not None:
        stale.__dict__ = vars(live)
