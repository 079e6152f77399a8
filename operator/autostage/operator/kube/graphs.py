"""The jobs' packed graphs. The latest few are kept, and the rest are read again when a planner needs them."""

import hashlib

from autostage.api.documents.reports import GRAPH_KEY
from autostage.operator.core.objects import Key, dig
from autostage.operator.kube.client import CONFIG_MAPS, Client

KEPT_BYTES = 16 * 2**20
_ENTRY_BYTES = 256


class GraphGone(Exception):
    """The report holds another graph by now, or none. Its watch will say so."""


class Graphs:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._size_bytes = 0

    def keep(self, text: str) -> str:
        """Returns its digest. The jobs of a sweep have the same graph, which is kept once."""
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
