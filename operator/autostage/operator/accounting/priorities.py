"""A job's priority, which is that of its pods."""

from collections.abc import Iterable
from typing import NamedTuple

from autostage.api.resources.job import JobSpec
from autostage.operator.core.objects import Object, dig, name_of


class Priority(NamedTuple):
    """A PriorityClass's value, and whether its pods may preempt."""

    value: int = 0
    preempts: bool = True


class Priorities:
    """The cluster's PriorityClasses by name, and its default."""

    def __init__(self, classes: Iterable[Object]) -> None:
        self._named: dict[str | None, Priority] = {}
        self.default_name: str | None = None
        # Of several defaults the API server takes the lowest.
        for item in sorted(classes, key=lambda item: -item.get("value", 0)):
            priority = Priority(item.get("value", 0), item.get("preemptionPolicy") != "Never")
            self._named[name_of(item)] = priority
            if item.get("globalDefault"):
                self._named[None], self.default_name = priority, name_of(item)

    def of(self, spec: JobSpec) -> Priority:
        name = dig(spec.template, "spec", "priorityClassName")
        return self._named.get(str(name) if name else None, Priority())
