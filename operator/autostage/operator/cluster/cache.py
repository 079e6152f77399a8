"""The operator's copy of the cluster.

Watches, lists and the answers to our own writes all land here, in any order. The newest version of an
object wins, so a job is never judged by a state older than what the operator last did to it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import lru_cache

from autostage.api.gpus import GPUS_ANNOTATION
from autostage.api.links import links_annotations
from autostage.api.reports import GRAPH_KEY, PROGRESS_KEY
from autostage.operator.cluster.client import CONFIG_MAPS, JOBS, NODES, PODS, PRIORITIES, QUEUES, QUOTAS, Kind
from autostage.operator.objects import Key, Object, condition_of, dig, key_of, owning_job

Listener = Callable[[Object | None, Object | None], None]
"""Gets the object before and after a change."""

_MAX_TOMBSTONES = 20_000


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def owner_key(item: Object) -> Key | None:
    owner = owning_job(item)
    return (key_of(item)[0], owner["name"]) if owner else None


class Store:
    def __init__(self, kind: Kind, trim: Callable[[Object], Object] = lambda item: item) -> None:
        self.kind = kind
        self.listeners: list[Listener] = []
        self._trim = trim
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
        old = self._items.get(key_of(item))
        newest = max(self._tombstones.get(item["metadata"]["uid"], 0), _version(old) if old else 0)
        if _version(item) <= newest:
            return
        metadata = {name: value for name, value in item["metadata"].items() if name != "managedFields"}
        # The items of a list do not say what they are.
        header = {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata}
        self._replace(key_of(item), self._trim(item | header))

    def drop(self, item: Object) -> None:
        """`item` was deleted, or lost the label that it is watched by."""
        uid = item["metadata"]["uid"]
        self._tombstones[uid] = max(_version(item), self._tombstones.get(uid, 0))
        if len(self._tombstones) > _MAX_TOMBSTONES:
            del self._tombstones[next(iter(self._tombstones))]
        if dig(self._items.get(key_of(item)), "metadata", "uid") == uid:
            self._replace(key_of(item), None)

    def keep_only(self, listed: set[Key], list_version: int) -> None:
        """Forget what a full list lacks. A watch that had to start again reports no such deletions."""
        for key, item in list(self._items.items()):
            if key not in listed and _version(item) <= list_version:
                self._replace(key, None)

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


def _pick(item: Object | None, *names: str) -> Object:
    return {name: item[name] for name in names if item and name in item}


def _trim_pod(pod: Object) -> Object:
    """Of other people's pods, which are most of a cluster, only what they take from a node is kept."""
    if owning_job(pod):
        return pod
    spec = _pick(
        pod["spec"], "nodeName", "overhead", "resources", "priorityClassName", "activeDeadlineSeconds"
    )
    for part in ("containers", "initContainers"):
        spec[part] = [_pick(c, "resources", "restartPolicy") for c in pod["spec"].get(part, [])]
    spec["volumes"] = [
        volume for volume in pod["spec"].get("volumes", []) if "persistentVolumeClaim" in volume
    ]
    metadata = _pick(pod["metadata"], "namespace", "name", "uid", "resourceVersion")
    return {"metadata": metadata, "spec": spec, "status": _pick(pod.get("status"), "phase")}


def _trim_node(node: Object) -> Object:
    ready = {"type": "Ready", "status": "Unknown"} | _pick(
        condition_of(node, "Ready"), "status", "lastTransitionTime"
    )
    metadata = _pick(node["metadata"], "name", "uid", "resourceVersion", "labels", "deletionTimestamp")
    annotations = _pick(node["metadata"].get("annotations"), GPUS_ANNOTATION, *links_annotations())
    return {
        "metadata": metadata | {"annotations": annotations},
        "spec": _pick(node.get("spec"), "taints", "unschedulable"),
        "status": {**_pick(node.get("status"), "allocatable"), "conditions": [ready]},
    }


def _trim_config_map(item: Object) -> Object:
    """An assignment can be most of a megabyte, and is seldom read back."""
    data = {} if item.get("immutable") else _pick(item.get("data"), GRAPH_KEY, PROGRESS_KEY)
    if GRAPH_KEY in data:
        data[GRAPH_KEY] = _shared(data[GRAPH_KEY])
    return _pick(item, "apiVersion", "kind", "metadata") | {"data": data}


@lru_cache(maxsize=32)
def _shared(text: str) -> str:
    """The jobs of a sweep have the same graph, which is then kept once."""
    return text


class Cache:
    def __init__(self) -> None:
        self.jobs = Store(JOBS)
        self.pods = Store(PODS, _trim_pod)
        self.nodes = Store(NODES, _trim_node)
        self.config_maps = Store(CONFIG_MAPS, _trim_config_map)
        self.queues, self.quotas, self.priorities = Store(QUEUES), Store(QUOTAS), Store(PRIORITIES)
        self.stores = {store.kind: store for store in vars(self).values()}

    def put(self, item: Object) -> None:
        if store := self.stores.get(Kind.of(item)):
            store.put(item)
