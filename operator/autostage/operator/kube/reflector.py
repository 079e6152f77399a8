"""Lists and watches one kind into its store, as client-go's Reflector does."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from autostage.operator.core.objects import UID_LABEL, key_of
from autostage.operator.kube.cache import Listing, Store, isolating_errors
from autostage.operator.kube.client import CONFIG_MAPS, FAILURES, ApiError, Client

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.2, 1, 2, 4)
"""The delays after the first failure in a row, the second, and so on."""
WATCH_SECONDS = 60
"""The length of one watch. Permissions are checked only when it begins, so this bounds a revocation's delay.
"""
_SELECTORS = {CONFIG_MAPS: UID_LABEL}


class Reflector:
    """Keeps one store current for one namespace, or for the whole cluster."""

    def __init__(self, client: Client, store: Store, namespace: str = "", selector: str = "") -> None:
        self._client, self.store, self._namespace = client, store, namespace
        self._selector = selector or _SELECTORS.get(store.kind, "")
        self._version = 0
        self.listed_at = 0.0

    @asynccontextmanager
    async def listed(self) -> AsyncIterator[Listing]:
        """Lists the objects, and yields the listing for the block to commit."""
        with self.store.listing(self._namespace) as listing:
            async for page in self._client.pages(self.store.kind, self._selector, self._namespace):
                for item in page["items"]:
                    with isolating_errors(self.store.kind, key_of(item)):
                        self.store.add(listing, item)
            listing.version = int(page["metadata"]["resourceVersion"])
            yield listing
        self._version, self.listed_at = listing.version, time.time()

    async def sync(self) -> None:
        async with self.listed() as listing:
            self.store.commit(listing)

    async def follow(self, resync_seconds: float, gives_up: bool = False) -> NoReturn:
        """Watches and relists for ever, after a first list. With `gives_up`, a lasting 403 is raised."""
        failures = refusals = 0
        while True:
            try:
                if failures or time.time() >= self.listed_at + resync_seconds:
                    await self.sync()
                await self._watch(self.listed_at + resync_seconds - time.time())
                failures = refusals = 0
            except FAILURES as error:
                code = error.code if isinstance(error, ApiError) else None
                refusals = refusals + 1 if code == 403 else 0
                if gives_up and refusals > len(RETRY_SECONDS):
                    raise
                if code != 410 and not (gives_up and refusals):
                    self.log_failure(error)
                await back_off(failures)
                failures += 1

    def log_failure(self, error: Exception) -> None:
        where = self._namespace or "the cluster"
        logger.warning(
            "Cannot read the %s of %s, and will try again: %r", self.store.kind.plural, where, error
        )

    async def _watch(self, most_seconds: float) -> None:
        seconds, began = max(math.ceil(min(most_seconds, WATCH_SECONDS)), 1), time.monotonic()
        kind, store = self.store.kind, self.store
        async for event in self._client.watch(kind, self._selector, self._namespace, self._version, seconds):
            item = event["object"]
            self._version = int(item["metadata"]["resourceVersion"])
            with isolating_errors(kind, key_of(item)):
                if event["type"] == "DELETED":
                    store.drop(item)
                elif event["type"] != "BOOKMARK":
                    store.put(item)
        if time.monotonic() < began + seconds - 1:
            await back_off(0)
            # The API server may have stopped for a restore. A watch from a future version would hang.
            page = await self._client.request("GET", kind.path(self._namespace), query={"limit": "1"})
            if int(page["metadata"]["resourceVersion"]) < self._version:
                raise ApiError(410, "the resourceVersion has gone back")


async def back_off(failures: int) -> None:
    await asyncio.sleep(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)] * random.uniform(0.75, 1.25))
