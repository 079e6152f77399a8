"""Posts Events."""

import logging
from datetime import datetime
from typing import NamedTuple

from autostage.operator.core.objects import Object
from autostage.operator.kube.client import FAILURES, Client

logger = logging.getLogger(__name__)


class Event(NamedTuple):
    """The content of a Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False


async def post_event(client: Client, subject: Object, event: Event, time: datetime) -> None:
    """Only logs API errors: the object's status says the same, and the caller's next steps must not wait."""
    where = "/".join(filter(None, (subject.get("namespace"), subject["name"])))
    logger.info("%s: %s: %r", where, event.reason, event.message)
    body = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{subject['name']}-", "namespace": subject.get("namespace", "default")},
        "involvedObject": subject,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "autostage"},
        "firstTimestamp": time.isoformat(),
        "lastTimestamp": time.isoformat(),
        "count": 1,
    }
    try:
        await client.create(body)
    except FAILURES as error:
        logger.warning("%s: could not post an Event: %s", where, error)
