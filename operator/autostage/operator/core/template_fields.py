"""Finds a misspelt field in a pod template where there is no API server to refuse the pod."""

from collections.abc import Iterator
from typing import Any

from autostage.api.manifests.validation import closest


def unknown_fields(value: Any, kind: str, path: str) -> Iterator[str]:
    """Yields a message for each unknown field.

    `kind` is a type as the Kubernetes client names it, such as List[V1Volume].
    """
    from kubernetes import client  # takes a second, which a job without a template is spared

    if isinstance(value, list) and kind.startswith("List["):
        for index, item in enumerate(value):
            yield from unknown_fields(item, kind.removeprefix("List[").removesuffix("]"), f"{path}[{index}]")
    elif isinstance(value, dict) and kind.startswith("V1"):
        model = getattr(client, kind)
        fields = {wire: model.openapi_types[name] for name, wire in model.attribute_map.items()}
        for name, item in value.items():
            if name in fields:
                yield from unknown_fields(item, fields[name], f"{path}.{name}")
            elif item is not None:
                guess = closest(name, list(fields))
                remedy = f"did you mean {guess}?" if guess else f"the fields here are {', '.join(fields)}"
                yield f"{path}.{name:.80}: unknown field; {remedy}"
