"""Reads the ConfigMaps, Secrets and fields that a pod's variables and volumes refer to."""

import base64
import json
import math
import re
from dataclasses import dataclass

from kubernetes.utils.quantity import parse_quantity

from autostage.sandbox.client import Object, RequestRefused, SandboxClient, core_path


class SetupError(Exception):
    """Raised when a pod cannot start yet. The message goes into its status and Events."""


@dataclass
class PodSources:
    """A pod and its node, with access to the objects that the pod refers to."""

    client: SandboxClient
    pod: Object
    node: Object
    pod_ip: str
    host_ip: str

    async def fetch(self, plural: str, name: str, namespaced: bool = True) -> Object:
        namespace = self.pod["metadata"]["namespace"] if namespaced else ""
        try:
            return await self.client.request("GET", core_path(plural, name, namespace))
        except RequestRefused as error:
            raise SetupError(str(error)) from error

    async def data(self, plural: str, name: str, optional: bool) -> dict[str, bytes]:
        """Returns the contents of a ConfigMap or a Secret."""
        try:
            item = await self.fetch(plural, name)
        except SetupError:
            if optional:
                return {}
            raise
        text, encoded = (
            ({}, item.get("data")) if plural == "secrets" else (item.get("data"), item.get("binaryData"))
        )
        return {key: value.encode() for key, value in (text or {}).items()} | {
            key: base64.b64decode(value) for key, value in (encoded or {}).items()
        }

    def downward(self, source: Object, container: str = "") -> str:
        """Returns a value of the downward API."""
        if "fieldRef" in source:
            return self._field(source["fieldRef"]["fieldPath"])
        if "resourceFieldRef" in source:
            return self._resource(source["resourceFieldRef"], container)
        raise SetupError(f"the sandbox does not support {', '.join(source)}")

    def _field(self, path: str) -> str:
        if path.startswith("status."):
            return self.pod_ip if path.startswith("status.podIP") else self.host_ip
        if match := re.fullmatch(r"metadata\.(labels|annotations)(?:\['(.*)'\])?", path):
            values = self.pod["metadata"].get(match[1], {})
            if match[2]:
                return values.get(match[2], "")
            return "\n".join(f"{key}={json.dumps(value)}" for key, value in sorted(values.items()))
        section, field = path.split(".")
        return self.pod[section].get(field, "")

    def _resource(self, reference: Object, container: str) -> str:
        spec = self.pod["spec"]
        name = reference.get("containerName") or container
        owner = next(
            (c for c in spec["containers"] + spec.get("initContainers", []) if c["name"] == name), None
        )
        if owner is None:
            raise SetupError(f"resourceFieldRef names container {name}, which the pod does not have")
        kind, resource = reference["resource"].split(".", 1)
        unset = self.node["status"].get("allocatable", {}).get(resource, 0) if kind == "limits" else 0
        amount = owner.get("resources", {}).get(kind, {}).get(resource, unset)
        return str(math.ceil(parse_quantity(amount) / (parse_quantity(reference.get("divisor", 1)) or 1)))
