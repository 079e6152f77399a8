"""A client for the API server, on raw JSON.

Typed models would cost several times the CPU with thousands of pods.
"""

import asyncio
import datetime
import json
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

logger = logging.getLogger(__name__)

Object = dict[str, Any]

_WATCH_SECONDS = 300


def timestamp(timespec: str = "seconds") -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


def core_path(plural: str, name: str = "", namespace: str = "") -> str:
    return "/".join(filter(None, ["/api/v1", namespace and f"namespaces/{namespace}", plural, name]))


class RequestRefused(Exception):
    """An error from the API server that a retry would not change."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class SandboxClient:
    """An asynchronous client with the administrator's certificate."""

    def __init__(self, url: str, pki: Path) -> None:
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        self.session = aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(ssl=context, limit=50), read_bufsize=2**22
        )

    async def request(self, method: str, path: str, body: Object | None = None) -> Object:
        """Sends a request, and retries through an outage as a kubelet does."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body)
        while True:
            try:
                async with self.session.request(
                    method, path, data=data, headers={"Content-Type": kind}
                ) as reply:
                    if reply.ok:
                        return await reply.json()
                    if reply.status < 500 and reply.status != 429:
                        raise RequestRefused(reply.status, (await reply.json())["message"])
            except (aiohttp.ClientError, TimeoutError) as error:
                logger.debug("%s %s: %s", method, path, error)
            await asyncio.sleep(0.5)

    async def write(self, method: str, path: str, body: Object | None = None) -> bool:
        """Returns False if the write is refused, which is routine when the object has just come or gone."""
        try:
            await self.request(method, path, body)
        except RequestRefused as error:
            if error.status not in (404, 409):
                logger.warning("%s %s: %s", method, path, error)
            return False
        return True

    async def ready(self) -> None:
        """Waits until the API server is ready."""
        while True:
            try:
                async with self.session.get("/readyz") as reply:
                    if reply.ok:
                        return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.2)


class Informer:
    """A cache of every object of one kind, by UID, that a watch keeps current."""

    def __init__(self, client: SandboxClient, plural: str, changed: Callable[[Object, bool], None]) -> None:
        """`changed` is called with each object that changes, and with whether it was deleted."""
        self._client = client
        self._path = core_path(plural)
        self._changed = changed
        self.objects: dict[str, Object] = {}

    async def run(self) -> NoReturn:
        while True:
            try:
                listing = await self._client.request("GET", self._path)
                current = {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid in self.objects.keys() - current.keys():
                    self._record(self.objects[uid], gone=True)
                for item in current.values():
                    self._record(item, gone=False)
                await self._watch(listing["metadata"]["resourceVersion"])
            except (aiohttp.ClientError, TimeoutError, RequestRefused, json.JSONDecodeError) as error:
                logger.info("the watch of %s ended: %s", self._path, error)
            await asyncio.sleep(0.2)

    async def _watch(self, version: str) -> None:
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(_WATCH_SECONDS)}
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 10)
        async with self._client.session.get(self._path, params=query, timeout=timeout) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                self._record(event["object"], gone=event["type"] == "DELETED")

    def _record(self, item: Object, gone: bool) -> None:
        item["metadata"].pop("managedFields", None)
        if gone:
            self.objects.pop(item["metadata"]["uid"], None)
        else:
            self.objects[item["metadata"]["uid"]] = item
        self._changed(item, gone)
