"""The operator's copy of the cluster, like client-go's informer cache.

Watch events, lists and the answers to our own writes all land here, in any order. The highest resourceVersion
wins, so a reconcile never sees a state older than the operator's last write. A list also replaces everything
known before it began, because versions go back when etcd is restored.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from autostage.operator.core.objects import Key, Object, dig, key_of, owner_key, owning_job
from autostage.operator.kube.client import CONFIG_MAPS, JOBS, NODES, PODS, PRIORITIES, QUEUES, QUOTAS, Kind
from autostage.operator.kube.graphs import GraphCache
from autostage.operator.kube.trimming import trim_config_map, trim_job, trim_node, trim_pod, trim_quota

logger = logging.getLogger(__name__)

Listener = Callable[[Object | None, Object | None], None]
"""Gets the object before and after a change."""

_MAX_TOMBSTONES = 20_000


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


@contextmanager
def isolating_errors(kind: Kind, key: Key) -> Iterator[None]:
    """Logs and swallows an error on one object, so that it does not end the list or watch that brought it."""
    try:
        yield
    except Exception:
        logger.exception("Cannot take in %s %s/%s", kind.name, *key)


@dataclass(eq=False)
class Listing:
    """A list request in progress. The store shows none of its items until it is complete."""

    namespace: str
    items: dict[Key, Object] = field(default_factory=dict)
    version: int = 0
    changed: set[Key] = field(default_factory=set)
    """The keys that the store has had updates for since the list began."""


class Store:
    """The cached objects of one kind, indexed by key and by the job that owns them."""

    def __init__(
        self,
        kind: Kind,
        trim: Callable[[Object], Object] = lambda item: item,
        wants: Callable[[Object], object] = lambda item: True,
        covers: Callable[[str], bool] = lambda namespace: True,
    ) -> None:
        """It keeps the objects that it `wants`, in the namespaces that it `covers`, after `trim`."""
        self.kind = kind
        self.listeners: list[Listener] = []
        self._trim, self._wants, self._covers = trim, wants, covers
        self._listings: list[Listing] = []
        self._items: dict[Key, Object] = {}
        self._children: defaultdict[Key, set[Key]] = defaultdict(set)
        self._tombstones: dict[str, int] = {}

    def get(self, key: Key) -> Object | None:
        return self._items.get(key)

    def all(self) -> Collection[Object]:
        return self._items.values()

    def children_of(self, job: Key) -> list[Object]:
        return [self._items[key] for key in sorted(self._children.get(job, ()))]

    def put(self, item: Object) -> None:
        key = key_of(item)
        if not self._is_newer(item):
            return
        if self._wants(item) and self._covers(key[0]):
            self._note_change(key)
            self._replace(key, self._trimmed(item))
        elif old := self._items.get(key):
            self.drop(item | {"metadata": item["metadata"] | {"uid": old["metadata"]["uid"]}})

    def drop(self, item: Object) -> None:
        """Removes an object that was deleted, or that lost the label by which it is watched."""
        uid = item["metadata"]["uid"]
        self._note_change(key_of(item))
        self._tombstones[uid] = max(_version(item), self._tombstones.get(uid, 0))
        if len(self._tombstones) > _MAX_TOMBSTONES:
            del self._tombstones[next(iter(self._tombstones))]
        if dig(self._items.get(key_of(item)), "metadata", "uid") == uid:
            self._replace(key_of(item), None)

    @contextmanager
    def listing(self, namespace: str = "") -> Iterator[Listing]:
        """Enter this before requesting a list. Then `add` each of its items, and `commit`."""
        self._listings.append(listing := Listing(namespace))
        try:
            yield listing
        finally:
            self._listings.remove(listing)

    def add(self, listing: Listing, item: Object) -> None:
        if self._wants(item):
            old = self._items.get(key := key_of(item))
            same = old and all(old["metadata"][n] == item["metadata"][n] for n in ("uid", "resourceVersion"))
            listing.items[key] = old if old and same else self._trimmed(item)

    def commit(self, listing: Listing) -> None:
        for key, item in listing.items.items():
            if key not in listing.changed:
                self._tombstones.pop(item["metadata"]["uid"], None)
            overrules = self._is_newer(item) if key in listing.changed else item is not self._items.get(key)
            if overrules and self._covers(key[0]):
                with isolating_errors(self.kind, key):
                    self._replace(key, item)
        self.keep_only(listing.items, listing.version, listing.namespace, listing.changed)

    def keep_only(
        self,
        listed: Container[Key],
        list_version: int,
        namespace: str = "",
        changed: Container[Key] | None = None,
    ) -> None:
        """Removes the objects that a full list lacks, except those that `changed` later than the list."""
        for key in [key for key in self._items if namespace in ("", key[0]) and key not in listed]:
            if _version(self._items[key]) <= list_version or (changed is not None and key not in changed):
                with isolating_errors(self.kind, key):
                    self._replace(key, None)

    def forget(self, namespace: str) -> None:
        self.keep_only((), 0, namespace, changed=())

    def _is_newer(self, item: Object) -> bool:
        old = self._items.get(key_of(item))
        newest = max(self._tombstones.get(item["metadata"]["uid"], 0), _version(old) if old else 0)
        return _version(item) > newest

    def _note_change(self, key: Key) -> None:
        for listing in self._listings:
            listing.changed.add(key)

    def _trimmed(self, item: Object) -> Object:
        metadata = {name: value for name, value in item["metadata"].items() if name != "managedFields"}
        # The items of a list do not say what they are.
        header = {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata}
        return self._trim(item | header)

    def _replace(self, key: Key, new: Object | None) -> None:
        old = self._items.pop(key, None)
        if old and (owner := owner_key(old)):
            self._children[owner].discard(key)
            if not self._children[owner]:
                del self._children[owner]
        if new:
            self._items[key] = new
            if owner := owner_key(new):
                self._children[owner].add(key)
        for listener in self.listeners:
            listener(old, new)


class Cache:
    """One `Store` for each kind that the operator watches."""

    def __init__(self) -> None:
        self.watches: Callable[[str], bool] = lambda namespace: True
        """Whether this operator runs a namespace's jobs, and has all of them in the cache."""

        def watched(namespace: str) -> bool:
            return self.watches(namespace)

        self.graphs = GraphCache()
        self.jobs = Store(JOBS, trim_job, covers=watched)
        self.pods = Store(PODS, trim_pod)  # Every namespace's pods take devices.
        self.nodes = Store(NODES, trim_node)
        self.config_maps = Store(
            CONFIG_MAPS, partial(trim_config_map, graphs=self.graphs), owning_job, watched
        )
        self.quotas = Store(QUOTAS, trim_quota, covers=watched)
        self.queues, self.priorities = Store(QUEUES), Store(PRIORITIES)
        self.stores = {store.kind: store for store in vars(self).values() if isinstance(store, Store)}

    def put(self, item: Object) -> None:
        if store := self.stores.get(Kind.of(item)):
            store.put(item)
