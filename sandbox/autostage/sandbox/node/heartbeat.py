"""Keeps any Node object Ready, whoever created it."""

import asyncio
import platform
import time
from typing import NoReturn

import psutil

from autostage.sandbox.client import Object, SandboxClient, core_path, timestamp
from autostage.sandbox.network import NODE_PORT

_CPUS = 16
"""The fewest CPUs that a node reports, so that several jobs can be scheduled on a small machine."""
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_RENEW_SECONDS = 10


class NodeHeartbeat:
    """Renews one Node's Lease, and fills in the labels and the status that it lacks."""

    def __init__(self, client: SandboxClient, node: Object, address: str) -> None:
        self._client = client
        self._address = address
        self._changed = asyncio.Event()
        self.node = node

    def update(self, node: Object) -> None:
        self.node = node
        self._changed.set()

    async def run(self) -> NoReturn:
        name = self.node["metadata"]["name"]
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
        usual = {
            "kubernetes.io/hostname": name[:63],
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": architecture,
        }
        labels = {
            key: value for key, value in usual.items() if key not in self.node["metadata"].get("labels", {})
        }
        await self._client.write("PATCH", core_path("nodes", name), {"metadata": {"labels": labels}})
        due = 0.0
        while True:
            self._changed.clear()
            if time.monotonic() >= due:
                due = time.monotonic() + _RENEW_SECONDS
                await self._renew_lease(name)
            if status := self._missing_status():
                # The version keeps a default from overwriting what the user has set meanwhile.
                version = {"resourceVersion": self.node["metadata"]["resourceVersion"]}
                patch = {"metadata": version, "status": status}
                await self._client.write("PATCH", core_path("nodes", f"{name}/status"), patch)
            try:
                async with asyncio.timeout(due - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                pass

    async def _renew_lease(self, name: str) -> None:
        spec = {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": timestamp("microseconds")}
        if not await self._client.write("PATCH", f"{_LEASES}/{name}", {"spec": spec}):
            owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": self.node["metadata"]["uid"]}
            lease = {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}
            await self._client.write("POST", _LEASES, lease)

    def _missing_status(self) -> Object:
        """Returns a patch with what is unset. What the user set is kept, even `Ready=False`."""
        status = self.node.get("status", {})
        patch: Object = {}
        defaults = {
            "cpu": str(max(_CPUS, psutil.cpu_count() or 1)),
            "memory": f"{psutil.virtual_memory().total // 1024}Ki",
            "ephemeral-storage": "100Gi",
            "pods": "110",
        }
        stated = defaults | status.get("capacity", {}) | status.get("allocatable", {})
        for field in ("capacity", "allocatable"):
            if absent := {name: value for name, value in stated.items() if name not in status.get(field, {})}:
                patch[field] = absent
        address = {"type": "InternalIP", "address": self._address}
        if address not in status.get("addresses", []):
            patch |= {"addresses": [address], "daemonEndpoints": {"kubeletEndpoint": {"Port": NODE_PORT}}}
        conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", [])}
        healthy = {
            "Ready": "True",
            "MemoryPressure": "False",
            "DiskPressure": "False",
            "PIDPressure": "False",
        }
        times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
        if unknown := [kind for kind in healthy if conditions.get(kind, "Unknown") == "Unknown"]:
            patch["conditions"] = [
                {"type": kind, "status": healthy[kind], "reason": "StandIn", "message": "", **times}
                for kind in unknown
            ]
        return patch
