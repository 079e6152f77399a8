"""An asynchronous client for the API server that sends and returns raw JSON."""

import asyncio
import json
import os
import random
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
import kubernetes.client
import kubernetes.config

from autostage.api.resources.job import API_VERSION, GROUP, KIND
from autostage.api.resources.queue import QUEUE_KIND
from autostage.operator.core.objects import Key, Object
from autostage.operator.kube.json_stream import lines, list_parts

ELEVATED_LABEL = f"{GROUP}/elevated"
"""The chart's admission policy requires this on a pod with Secrets or privileges, and checks it further."""

_TIMEOUT = aiohttp.ClientTimeout(total=60)
_PAGE_SIZE = 500
_TOKEN_SECONDS = 10
_RETRY_SECONDS = (0.1, 0.3, 0.9)
_PATIENCE_SECONDS = 10
"""No retry begins later than this, since one namespace's broken webhook must not hold every worker."""
_LONGEST_RETRY_AFTER_SECONDS = 300


class Kind(NamedTuple):
    """A kind of Kubernetes object, with the paths of its resource."""

    api_version: str
    name: str

    @classmethod
    def of(cls, item: Object) -> "Kind":
        return cls(item["apiVersion"], item["kind"])

    @property
    def plural(self) -> str:
        name = self.name.lower()
        return f"{name[:-1]}ies" if name.endswith("y") else f"{name}es" if name.endswith("s") else f"{name}s"

    def path(self, namespace: str = "", name: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self.plural}" + (f"/{quote(name, safe='')}" if name else "")


JOBS = Kind(API_VERSION, KIND)
QUEUES = Kind(API_VERSION, QUEUE_KIND)
QUOTAS = Kind("v1", "ResourceQuota")
PRIORITIES = Kind("scheduling.k8s.io/v1", "PriorityClass")
LEASES = Kind("coordination.k8s.io/v1", "Lease")
PODS = Kind("v1", "Pod")
NODES = Kind("v1", "Node")
NAMESPACES = Kind("v1", "Namespace")
CONFIG_MAPS = Kind("v1", "ConfigMap")
CLAIMS = Kind("v1", "PersistentVolumeClaim")
VOLUMES = Kind("v1", "PersistentVolume")
POLICIES = Kind("networking.k8s.io/v1", "NetworkPolicy")
ENDPOINTS = Kind("discovery.k8s.io/v1", "EndpointSlice")


class ApiError(Exception):
    """The API server answered with an error code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)
"""All the ways in which a call can fail."""


class Client:
    """Calls the API server, retries transient errors, and refuses to write without the Lease."""

    def __init__(self, session: aiohttp.ClientSession, config: kubernetes.client.Configuration) -> None:
        self._session = session
        self._config = config
        self.may_write: Callable[[], bool] = lambda: True
        self._token: str | None = None
        self._token_due = 0.0
        self._not_before: dict[tuple[str, str], float] = {}
        """When each method and path may be called again, after a Retry-After too long to wait for."""

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        async with await self._send(method, path, body, query, content_type) as response:
            return json.loads(await response.read())

    async def _send(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        limits: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> aiohttp.ClientResponse:
        """Returns a successful response, unread. A write is safe to retry: it names its object or version."""
        began, url, delays = time.monotonic(), self._config.host + path, iter(_RETRY_SECONDS)
        if (left := self._not_before.get((method, path), 0) - began) > 0:
            raise ApiError(429, f"the API server has asked to wait for another {left:.0f} s")
        while True:
            if method != "GET" and not self.may_write():
                raise ApiError(503, "this copy of the operator could not renew its Lease")
            headers = {"Content-Type": content_type} | self._authorization()
            response = await self._session.request(
                method, url, json=body, params=query, headers=headers, timeout=limits
            )
            if response.ok:
                return response
            async with response:
                error = ApiError(response.status, _message_in(await response.text(errors="replace")))
            if error.code != 429 and error.code < 500:
                raise error
            now, asked, delay = time.monotonic(), _retry_after_seconds(response), next(delays, None)
            if delay is None or now + max(asked, delay) > began + _PATIENCE_SECONDS:
                self._not_before = {call: until for call, until in self._not_before.items() if until > now}
                self._not_before[method, path] = now + asked
                raise error
            await asyncio.sleep(asked + delay * random.uniform(0.5, 1))

    def _authorization(self) -> dict[str, str]:
        """Rereads the token only every few seconds, since its file is rotated long before it expires."""
        if time.monotonic() >= self._token_due:
            self._token = self._config.get_api_key_with_prefix("BearerToken")
            self._token_due = time.monotonic() + _TOKEN_SECONDS
        return {"Authorization": self._token} if self._token else {}

    async def get(self, kind: Kind, key: Key) -> Object | None:
        try:
            return await self.request("GET", kind.path(*key))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def create(self, item: Object, dry_run: bool = False) -> Object:
        # Without Strict, a misspelt field of a job's template would be dropped in silence.
        path = Kind.of(item).path(item["metadata"]["namespace"])
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        try:
            return await self.request("POST", path, item, query)
        except ApiError as error:
            if error.code != 403 or f"needs the label {ELEVATED_LABEL}" not in error.message:
                raise
        # Only the API server can tell, because webhooks add Secrets and privileges too.
        metadata = item["metadata"] | {"labels": item["metadata"]["labels"] | {ELEVATED_LABEL: "true"}}
        return await self.request("POST", path, item | {"metadata": metadata}, query)

    async def patch(self, kind: Kind, key: Key, patch: Object) -> Object:
        """Sends a strategic merge patch, which only the built-in kinds accept."""
        content_type = "application/strategic-merge-patch+json"
        return await self.request("PATCH", kind.path(*key), patch, content_type=content_type)

    async def pages(self, kind: Kind, selector: str, namespace: str = "") -> AsyncIterator[Object]:
        """Lists a kind as a stream of pages with at most one item. The last page has the list's metadata."""
        query = {"limit": str(_PAGE_SIZE), "labelSelector": selector}
        while True:
            async with await self._send("GET", kind.path(namespace), query=query) as response:
                async for page in list_parts(response.content):
                    yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def watch(
        self, kind: Kind, selector: str, namespace: str, version: int, seconds: int
    ) -> AsyncIterator[Object]:
        """Yields the events after `version`, for at most `seconds`."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "labelSelector": selector}
        query |= {"resourceVersion": str(version), "timeoutSeconds": str(seconds)}
        # A connection can die without being closed, so the client needs a timeout of its own.
        limits = aiohttp.ClientTimeout(total=seconds + 30, connect=30)
        async with await self._send("GET", kind.path(namespace), query=query, limits=limits) as response:
            async for event in lines(response.content):
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                yield event


def _message_in(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text


def _retry_after_seconds(response: aiohttp.ClientResponse) -> int:
    text = response.headers.get("Retry-After", "")
    return min(int(text), _LONGEST_RETRY_AFTER_SECONDS) if text.isdecimal() else 0


@asynccontextmanager
async def connect(kubeconfig: Path | None = None) -> AsyncIterator[Client]:
    """Connects with the pod's ServiceAccount, or outside a pod with the current kubeconfig."""
    config = kubernetes.client.Configuration()
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        kubernetes.config.load_incluster_config(config)
    else:
        kubernetes.config.load_kube_config(kubeconfig and str(kubeconfig), client_configuration=config)
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    # Each watch holds a connection, and there may be three for every namespace.
    connector = aiohttp.TCPConnector(ssl=context if config.verify_ssl else False, limit=0)
    # One chunk of a compressed list can unpack to hundreds of megabytes.
    headers = {"User-Agent": "autostage-operator", "Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield Client(session, config)
