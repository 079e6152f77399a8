"""Looks up what a job's pods would mount. A pod that lacks one of these hangs with its devices held."""

from datetime import datetime, timedelta

from autostage.operator.capacity.claims import Claim, claim_names, modes_in_use
from autostage.operator.cluster.client import CLAIMS, CONFIG_MAPS, VOLUMES, Client
from autostage.operator.job import Job
from autostage.operator.lifecycle.observation import Obstacle
from autostage.operator.objects import dig, is_deleted
from autostage.operator.specs.support import ASSIGNMENT_FILE

POLL_INTERVAL = timedelta(seconds=3)


async def find_mounts(client: Client, job: Job, now: datetime) -> list[Claim] | Obstacle:
    """The job's claims, or the first thing that is missing."""

    def absent(kind: str, name: str, state: str = "does not exist") -> Obstacle:
        message = f"{kind} {name} {state} in namespace {job.namespace}; the job starts once you create it"
        return Obstacle(f"{kind}NotFound", message, until=now + POLL_INTERVAL)

    for name in _config_map_names(job):
        if await client.get(CONFIG_MAPS, (job.namespace, name)) is None:
            return absent(CONFIG_MAPS.name, name)
    claims = []
    for name in claim_names(job.spec):
        claim = await client.get(CLAIMS, (job.namespace, name))
        if claim is None or is_deleted(claim):
            return absent(CLAIMS.name, name, "is being deleted" if claim else "does not exist")
        volume_name = claim["spec"].get("volumeName")
        volume = await client.get(VOLUMES, ("", volume_name)) if volume_name else None
        selector = dig(volume, "spec", "nodeAffinity", "required")
        modes = modes_in_use(job.spec, name, claim["spec"]["accessModes"])
        claims.append(Claim(job.namespace, name, modes, volume is not None, selector))
    return claims


def _config_map_names(job: Job) -> list[str]:
    sources = [volume.get("configMap") for volume in dig(job.spec.template, "spec", "volumes") or []]
    names = [dig(source, "name") for source in sources if not dig(source, "optional")]
    code = [job.spec.code.config_map] if job.spec.code else []
    return code + [name for name in names if isinstance(name, str) and name]


async def read_assignment(client: Client, job: Job) -> str | None:
    """That of the job's newest attempt."""
    item = await client.get(CONFIG_MAPS, (job.namespace, job.attempt_name(job.status.attempt)))
    return dig(item, "data", ASSIGNMENT_FILE)
