"""Resolves a container's `env` and `envFrom`."""

import os
import re
from collections.abc import Mapping

from autostage.sandbox.client import Object
from autostage.sandbox.node.pods.sources import PodSources, SetupError

_KINDS = {"configMap": "configmaps", "secret": "secrets"}


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replaces `$(NAME)` if NAME is set, and `$$` with a dollar sign."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


async def variables(container: Object, sources: PodSources, services: Mapping[str, str]) -> dict[str, str]:
    """Returns the declared variables. The image's are left out, because `$(NAME)` cannot see those."""
    found = dict(services)
    for entry in container.get("envFrom", []):
        for kind, plural in _KINDS.items():
            if reference := entry.get(f"{kind}Ref"):
                data = await sources.data(plural, reference["name"], reference.get("optional", False))
                found |= {entry.get("prefix", "") + key: os.fsdecode(value) for key, value in data.items()}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            found[entry["name"]] = expand(entry.get("value", ""), found)
        elif (value := await _referenced(entry["valueFrom"], container["name"], sources)) is not None:
            found[entry["name"]] = value
    return found


async def _referenced(source: Object, container: str, sources: PodSources) -> str | None:
    for kind, plural in _KINDS.items():
        if reference := source.get(f"{kind}KeyRef"):
            name, key, optional = reference["name"], reference["key"], reference.get("optional", False)
            data = await sources.data(plural, name, optional)
            if key not in data and not optional:
                raise SetupError(f"couldn't find key {key} in {kind} {name}")
            return os.fsdecode(data[key]) if key in data else None
    return sources.downward(source, container)
