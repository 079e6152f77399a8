"""Leader election: a Lease lets one copy of the operator act at a time.

No two clocks are compared. A holder counts as dead when its Lease has not changed for the whole duration, and
it stops writing well before that.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from autostage.operator.core.objects import Key, Object, dig
from autostage.operator.kube.client import FAILURES, LEASES, Client

logger = logging.getLogger(__name__)

DURATION_SECONDS = 20
_WRITING_PART, _RENEWING_PART, _POLLING_PART = 0.7, 0.2, 0.05


class LeaseLost(Exception):
    """Another copy has held the Lease, so this one's memory is out of date and it must exit."""


class Lease:
    """This copy's view of the Lease, which it acquires, renews and releases."""

    def __init__(self, client: Client, key: Key, identity: str, seconds: int = DURATION_SECONDS) -> None:
        """`identity` is the pod's name, so that a restarted container need not wait for its own Lease."""
        self._client, self._key, self._identity, self._seconds = client, key, identity, seconds
        self._renewed = -math.inf
        self._seen: tuple[object, float] = None, 0
        self._transitions: int | None = None
        self.standing_by = False

    def is_held(self) -> bool:
        return time.monotonic() < self._renewed + _WRITING_PART * self._seconds

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(_POLLING_PART * self._seconds)

    async def keep(self) -> NoReturn:
        """Renews the Lease, through any outage of the API server. Raises `LeaseLost`."""
        while True:
            await asyncio.sleep(_RENEWING_PART * self._seconds)
            await self.acquire()

    async def release(self) -> None:
        self._renewed = -math.inf
        with suppress(*FAILURES):
            async with asyncio.timeout(_RENEWING_PART * self._seconds):
                lease = await self._client.get(LEASES, self._key)
                if lease and dig(lease, "spec", "holderIdentity") == self._identity:
                    await self._write(lease, lease["spec"] | {"holderIdentity": None})

    async def _try(self) -> bool:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_WRITING_PART * self._seconds / 2):
                lease = await self._client.get(LEASES, self._key)
                if (spec := self._claim(lease)) is None:
                    return False
                await self._write(lease, spec)
        except FAILURES as error:
            logger.warning("Cannot take or renew Lease %s/%s: %r", *self._key, error)
            return False
        self._renewed, self._transitions, self.standing_by = began, spec["leaseTransitions"], False
        return True

    def _claim(self, lease: Object | None) -> Object | None:
        """Returns the spec that takes or renews the Lease, or None while another copy holds it."""
        spec = dig(lease, "spec") or {}
        holder, transitions = spec.get("holderIdentity"), spec.get("leaseTransitions", 0)
        others = holder not in (None, "", self._identity)
        if lease and self._transitions is not None and (others or transitions != self._transitions):
            raise LeaseLost(f"{holder or 'another copy'} has taken the Lease")
        if self._seen[0] != spec:
            self._seen = spec, time.monotonic()
        if others and time.monotonic() < self._seen[1] + spec.get("leaseDurationSeconds", self._seconds):
            if not self.standing_by:
                logger.info("Standing by while %s holds the Lease", holder)
            self.standing_by = True
            return None
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        own = holder == self._identity
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "acquireTime": spec.get("acquireTime") if own else now,
            "renewTime": now,
            "leaseTransitions": transitions + (not own),
        }

    async def _write(self, lease: Object | None, spec: Object) -> None:
        """Writes at the resourceVersion that was read, so of two copies that try at once, one fails."""
        namespace, name = self._key
        if lease:
            await self._client.request("PUT", LEASES.path(namespace, name), lease | {"spec": spec})
        else:
            await self._client.request(
                "POST", LEASES.path(namespace), {"metadata": {"name": name}, "spec": spec}
            )
