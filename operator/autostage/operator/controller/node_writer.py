"""Records a job's fault in its node's annotation, and posts an Event when that closes the node."""

import logging

from autostage.api.hardware.node_faults import FAULTS_ANNOTATION, Fault
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import FAILURES, NODES, ApiError, Client
from autostage.operator.kube.events import Event, post_event
from autostage.operator.nodes.quarantine import faults_of, with_fault

logger = logging.getLogger(__name__)

_TRIES = 4


async def record_node_fault(
    client: Client, cache: Cache, name: str, fault: Fault, first_seconds: int
) -> None:
    """Only logs API errors: the job's own status already keeps it off the node."""
    try:
        for _ in range(_TRIES):
            try:
                return await _note(client, cache, name, fault, first_seconds)
            except ApiError as error:
                if error.code != 409:
                    raise
    except FAILURES as error:
        logger.warning("Could not note a fault on node %s: %r", name, error)


async def _note(client: Client, cache: Cache, name: str, fault: Fault, first_seconds: int) -> None:
    if (node := await client.get(NODES, ("", name))) is None:
        return
    record, closure = with_fault(faults_of(node), fault, first_seconds)
    metadata = {
        "resourceVersion": node["metadata"]["resourceVersion"],
        "annotations": {FAULTS_ANNOTATION: record.model_dump_json(exclude_none=True)},
    }
    cache.put(await client.patch(NODES, ("", name), {"metadata": metadata}))
    if closure:
        whom = f"the jobs of {closure.tenant}" if closure.tenant else "all jobs"
        message = (
            f"closed to {whom} until {closure.until:%Y-%m-%d %H:%M} UTC, since several met a fault here, "
            f"the last {fault.reason}; once it is mended, run `kubectl annotate node {name} "
            f"{FAULTS_ANNOTATION}-`"
        )
        # As the kubelet does, whose Events `kubectl describe node` finds by a UID that is the name.
        subject = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}
        await post_event(client, subject, Event("NodeClosed", message, warning=True), fault.time)
