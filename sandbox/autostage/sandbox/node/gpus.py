"""Gives pods an emulated GPU, through environment variables that a Node names."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autostage.api.errors import UserError

GPU = "nvidia.com/gpu"
DRIVER_ANNOTATION = "sandbox.autostage.dev/gpu-driver"
DRIVER_VARIABLE = "AUTOSTAGE_SANDBOX_GPU_DRIVER"
"""In the shell that starts the sandbox, it names the driver of every node without the annotation."""


def _annotation(node: Mapping[str, Any]) -> str | None:
    return node["metadata"].get("annotations", {}).get(DRIVER_ANNOTATION)


def has_driver(node: Mapping[str, Any]) -> bool:
    return bool(_annotation(node) or os.environ.get(DRIVER_VARIABLE))


@dataclass(frozen=True)
class GpuDriver:
    """The environment variables that give a node's pods something that acts as CUDA."""

    variables: dict[str, str]

    @classmethod
    def default(cls) -> "GpuDriver | None":
        text = os.environ.get(DRIVER_VARIABLE)
        return cls._parse(text, DRIVER_VARIABLE) if text else None

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> "GpuDriver | None":
        text = _annotation(node)
        source = f"the annotation {DRIVER_ANNOTATION} of node {node['metadata']['name']}"
        return cls._parse(text, source) if text else cls.default()

    @classmethod
    def _parse(cls, text: str, source: str) -> "GpuDriver":
        try:
            variables = json.loads(text)
        except ValueError:
            variables = None
        if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
            raise UserError(
                f'{source} must be a JSON object of strings, such as {{"PYTHONPATH": "/opt/cuda"}}'
            )
        return cls(variables)

    def add_to(self, environment: Mapping[str, str], container: Mapping[str, Any]) -> dict[str, str]:
        """Adds the variables. As under the device plugin, a container sees only its own GPUs, from 0."""
        count = int(container.get("resources", {}).get("limits", {}).get(GPU, 0))
        result = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))), **self.variables, **environment}
        for name, value in self.variables.items():
            if name.endswith("PATH") and environment.get(name, value) != value:
                result[name] = value + os.pathsep + environment[name]
        return result
