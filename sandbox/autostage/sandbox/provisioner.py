"""Binds claims to folders, as a cluster's default StorageClass would."""

import asyncio
from pathlib import Path
from typing import NoReturn

from kubernetes.utils.quantity import parse_quantity

from autostage.sandbox.client import Informer, Object, SandboxClient, core_path
from autostage.sandbox.folders import remove_tree

PROVISIONER = "sandbox.autostage.dev/folder"
STORAGE_CLASS = "standard"
_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"


class FolderProvisioner:
    """Makes a folder and a PersistentVolume for each claim, and deletes them when it is released."""

    def __init__(self, client: SandboxClient, root: Path) -> None:
        self._client = client
        self._root = root
        self._changed = asyncio.Event()

    async def run(self) -> NoReturn:
        # Not marked as the default: that would keep classless claims from the user's classless volumes.
        storage_class = {"metadata": {"name": STORAGE_CLASS}, "provisioner": PROVISIONER}
        await self._client.write("POST", "/apis/storage.k8s.io/v1/storageclasses", storage_class)
        claims, volumes = (
            Informer(self._client, plural, lambda *_: self._changed.set())
            for plural in ("persistentvolumeclaims", "persistentvolumes")
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(claims.run())
            tasks.create_task(volumes.run())
            while True:
                await self._changed.wait()
                self._changed.clear()
                await self._reconcile(list(claims.objects.values()))
        raise AssertionError("unreachable")

    async def _reconcile(self, claims: list[Object]) -> None:
        # Read afresh: from a stale copy, a folder that a new claim already uses could be deleted again.
        volumes = (await self._client.request("GET", core_path("persistentvolumes")))["items"]
        for volume in volumes:
            metadata = volume["metadata"]
            ours = metadata.get("annotations", {}).get(_PROVISIONED_BY) == PROVISIONER
            if ours and volume["status"].get("phase") == "Released" and "deletionTimestamp" not in metadata:
                if volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
                    await asyncio.to_thread(remove_tree, self._folder(volume["spec"]["claimRef"]))
                await self._client.write("DELETE", core_path("persistentvolumes", metadata["name"]))
        for claim in claims:
            if _wants_folder(claim) and not any(_is_for(volume, claim) for volume in volumes):
                await self._provision(claim)

    def _folder(self, claim: Object) -> Path:
        return self._root / claim["namespace"] / claim["name"]

    async def _provision(self, claim: Object) -> None:
        reference = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        folder = self._folder(reference)
        # Files that were there before the claim are not the claim's to take with it.
        policy = "Retain" if folder.exists() else "Delete"
        folder.mkdir(parents=True, exist_ok=True)
        volume = {
            "metadata": {"name": f"pvc-{reference['uid']}", "annotations": {_PROVISIONED_BY: PROVISIONER}},
            "spec": {
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "claimRef": reference,
                "hostPath": {"path": str(folder)},
                "persistentVolumeReclaimPolicy": policy,
                "storageClassName": claim["spec"].get("storageClassName", ""),
            },
        }
        await self._client.write("POST", core_path("persistentvolumes"), volume)


def _wants_folder(claim: Object) -> bool:
    spec = claim["spec"]
    chooses_volume = "volumeName" in spec or "selector" in spec
    return not chooses_volume and spec.get("storageClassName", STORAGE_CLASS) == STORAGE_CLASS


def _is_for(volume: Object, claim: Object) -> bool:
    """Returns whether the volume is reserved for the claim's name, or Kubernetes will bind it to it."""
    offer, need = volume["spec"], claim["spec"]
    if reference := offer.get("claimRef"):
        return all(reference.get(key) == claim["metadata"][key] for key in ("namespace", "name"))
    return (
        offer.get("storageClassName", "") == need.get("storageClassName", "")
        and set(need["accessModes"]) <= set(offer["accessModes"])
        and parse_quantity(offer["capacity"]["storage"])
        >= parse_quantity(need["resources"]["requests"]["storage"])
    )
