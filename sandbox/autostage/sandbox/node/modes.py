"""The annotation that makes a node or a pod only pretend to run, for tests of GPUs, scale and faults."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from autostage.sandbox.node.gpus import GPU, has_driver

MODE_ANNOTATION = "sandbox.autostage.dev/mode"


class Mode(StrEnum):
    """How the sandbox treats a node or a pod."""

    RUN = "run"
    HOLD = "hold"
    """Pods are reported as running and ready, and no process starts."""
    DEAD = "dead"
    """As after a power cut: processes end, and nothing more is reported."""


def mode_of(item: Mapping[str, Any]) -> Mode:
    value = item["metadata"].get("annotations", {}).get(MODE_ANNOTATION)
    return Mode(value) if value in list(Mode) else Mode.RUN


def is_held(pod: Mapping[str, Any], node: Mapping[str, Any]) -> bool:
    """Returns whether the pod only pretends to run: by annotation, or for devices that the node lacks."""
    limits = {name for c in pod["spec"]["containers"] for name in c.get("resources", {}).get("limits", {})}
    if has_driver(node):
        limits.discard(GPU)
    return Mode.HOLD in (mode_of(pod), mode_of(node)) or any("/" in name for name in limits)


def is_unpullable(image: str) -> bool:
    """Returns whether the image's registry ends in `.invalid`, which a real node could not reach either."""
    return "/" in image and image.split("/")[0].split(":")[0].endswith(".invalid")
