"""Looks up the ConfigMaps and claims that a job's pods mount.

A pod that lacks one would hang while it holds devices, so the job waits without pods instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from autostage.operator.core.job import CODE_LABEL, Job
from autostage.operator.core.objects import Object, dig, is_deleted, name_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.client import CLAIMS, CONFIG_MAPS, VOLUMES, Client
from autostage.operator.nodes.claims import Claim, claim_names, modes_in_use
from autostage.operator.specs.children import code_copy, default_claim

POLL_INTERVAL = timedelta(seconds=3)


@dataclass
class Mounts:
    """The result of such a lookup."""

    claims: Sequence[Claim] = ()
    missing: Obstacle | None = None
    """Why the job must wait, for the first object that is absent or unusable."""
    to_create: list[Object] = field(default_factory=list)
    """Absent objects that the operator creates itself."""


async def find_code(client: Client, job: Job, own: Sequence[Object], now: datetime) -> Mounts:
    """Looks up the ConfigMap in `spec.code`, unless the job's copy of it is among its `own` ConfigMaps."""
    if job.spec.code is None or any(name_of(item) == job.code_name for item in own):
        return Mounts()
    name = job.spec.code.config_map
    if (source := await client.get(CONFIG_MAPS, (job.namespace, name))) is None:
        return Mounts(missing=_absent(job, now, CONFIG_MAPS.name, name))
    copy = code_copy(job, source)
    if job.applied.code_digest not in (None, copy["metadata"]["labels"][CODE_LABEL]):
        message = (
            f"ConfigMap {job.code_name}, the job's copy of its code, was deleted, and {name} has changed "
            "since it was made; restore the files, or delete the job and apply it again"
        )
        return Mounts(missing=Obstacle("CodeChanged", message, until=now + POLL_INTERVAL))
    return Mounts(to_create=[copy])


async def find_volumes(client: Client, job: Job, now: datetime) -> Mounts:
    for name in _config_map_names(job):
        if await client.get(CONFIG_MAPS, (job.namespace, name)) is None:
            return Mounts(missing=_absent(job, now, CONFIG_MAPS.name, name))
    claims, to_create = [], []
    for name in claim_names(job.spec):
        claim = await client.get(CLAIMS, (job.namespace, name))
        # On a new, empty claim, a job that has already trained would silently start from step 1.
        if claim is None and job.status.plan is None and (claim := default_claim(job, name)):
            to_create.append(claim)
        if claim is None or is_deleted(claim):
            state = "is being deleted" if claim else "does not exist"
            return Mounts(missing=_absent(job, now, CLAIMS.name, name, state))
        volume_name = claim["spec"].get("volumeName")
        volume = await client.get(VOLUMES, ("", volume_name)) if volume_name else None
        selector = dig(volume, "spec", "nodeAffinity", "required")
        modes = modes_in_use(job.spec, name, claim["spec"]["accessModes"])
        export = _export(volume["spec"]) if volume else None
        claims.append(Claim(job.namespace, name, modes, volume is not None, selector, export))
    return Mounts(claims, to_create=to_create)


def _absent(job: Job, now: datetime, kind: str, name: str, state: str = "does not exist") -> Obstacle:
    message = f"{kind} {name} {state} in namespace {job.namespace}; the job starts once you create it"
    return Obstacle(f"{kind}NotFound", message, until=now + POLL_INTERVAL)


def _export(volume: Object) -> tuple[str, str] | None:
    """Returns the storage system and the path behind a PersistentVolume, where its spec tells."""
    if nfs := volume.get("nfs"):
        return nfs["server"], nfs["path"]
    if csi := volume.get("csi"):
        named = {key.lower(): value for key, value in (csi.get("volumeAttributes") or {}).items()}
        if "server" in named and "share" in named:
            return named["server"], f"{named['share']}/{named.get('subdir', '')}"
        return f"{csi['driver']} {csi['volumeHandle']}", ""
    if "hostPath" in volume and "nodeAffinity" not in volume:
        return "hostPath", volume["hostPath"]["path"]
    return None


def _config_map_names(job: Job) -> list[str]:
    sources = [volume.get("configMap") for volume in dig(job.spec.template, "spec", "volumes") or []]
    return [name for source in sources if not dig(source, "optional") and (name := dig(source, "name"))]
