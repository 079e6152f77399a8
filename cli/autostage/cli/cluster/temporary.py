"""What a command needs to create pods of its own, and to remove them however it ends."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autostage.api.errors import UserError
from autostage.cli.cluster.connection import FORBIDDEN, Connection
from autostage.operator.core.objects import Object
from autostage.operator.specs.security import without_default_ids

CANNOT_START = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
"""The reasons of a waiting container that more waiting will not mend."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def create_object(connection: Connection, collection: str, item: Object, forbidden: str) -> Object:
    """Tries a refused pod again without our user and group IDs, since OpenShift accepts only its own."""
    try:
        return connection.send("POST", collection, item, forbidden=forbidden)
    except UserError as error:
        if error.reason != FORBIDDEN or item["kind"] != "Pod" or not (other := without_default_ids(item)):
            raise
    return connection.send("POST", collection, other, forbidden=forbidden)


@contextmanager
def on_stop_signals(handler: Any) -> Iterator[None]:
    """Handles the signals that end a command, except any that it was started to ignore, as by nohup."""
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
