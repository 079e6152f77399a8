"""Caches the jobs' packed graphs, which are too large to keep them all in memory."""

import hashlib

from autostage.api.documents.reports import GRAPH_KEY
from autostage.operator.core.objects import Key, dig
from autostage.operator.kube.client import CONFIG_MAPS, Client

KEPT_BYTES = 16 * 2**20
_ENTRY_BYTES = 256


class GraphGone(Exception):
    """The report ConfigMap now holds another graph, or none. A watch event for that will follow."""


class GraphCache:
    """The most recent graphs by digest. The others are read from the API server when a planner needs them."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._size_bytes = 0

    def keep(self, text: str) -> str:
        """Stores a graph and returns its digest. The jobs of a sweep share one stored copy."""
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        if self._texts.pop(digest, None) is None:
            self._size_bytes += len(text) + _ENTRY_BYTES
        self._texts[digest] = text
        while self._size_bytes > KEPT_BYTES:
            self._size_bytes -= len(self._texts.pop(next(iter(self._texts)))) + _ENTRY_BYTES
        return digest

    async def read(self, client: Client, report: Key, digest: str) -> str:
        if (text := self._texts.get(digest)) is None:
            text = dig(await client.get(CONFIG_MAPS, report), "data", GRAPH_KEY) or ""
            if self.keep(text) != digest:
                raise GraphGone
        return text
