"""Runs the reflectors that keep the cache current, for the cluster and for each watched namespace."""

import asyncio
import logging
from contextlib import AsyncExitStack
from fnmatch import fnmatchcase
from itertools import count
from typing import NoReturn

from autostage.operator.core import metrics
from autostage.operator.core.objects import Object, name_of, pick
from autostage.operator.core.settings import Settings
from autostage.operator.kube.cache import Cache, Store
from autostage.operator.kube.client import FAILURES, NAMESPACES, Client
from autostage.operator.kube.reflector import Reflector, back_off

logger = logging.getLogger(__name__)

_ALL = ""


class Informers:
    """Starts and stops each namespace's reflectors by themselves, so one's failure affects no other."""

    def __init__(self, client: Client, cache: Cache, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self.synced = asyncio.Event()
        """Set once the cluster has been read, and each chosen namespace has been tried."""
        self._per_namespace = cache.quotas, cache.config_maps, cache.jobs
        self._cluster_wide = [
            Reflector(client, store) for store in cache.stores.values() if store not in self._per_namespace
        ]
        self._selected, self._selection_changed = Store(NAMESPACES, _trim_namespace), asyncio.Event()
        self._selected.listeners.append(lambda old, new: self._selection_changed.set())
        if settings.namespace_selector:
            self._cluster_wide.append(Reflector(client, self._selected, selector=settings.namespace_selector))
        self._read: set[str] = set()
        cache.watches = self._watches

    def _watches(self, namespace: str) -> bool:
        return namespace in self._read or (_ALL in self._read and not self._is_system(namespace))

    def _is_system(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, pattern) for pattern in self._settings.system_namespaces)

    def _chosen(self) -> set[str]:
        if not (self._settings.watch_namespaces or self._settings.namespace_selector):
            return {_ALL}
        names = {*self._settings.watch_namespaces, *map(name_of, self._selected.all())}
        return {name for name in names if not self._is_system(name)}

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            for reflector in self._cluster_wide:
                await _first_list(reflector)
                group.create_task(reflector.follow(self._settings.resync_seconds))
            listed = list(self._cluster_wide)
            metrics.LAST_RESYNC.set_function(lambda: min(reflector.listed_at for reflector in listed))
            tasks: dict[str, asyncio.Task[NoReturn]] = {}
            while True:
                self._selection_changed.clear()
                chosen = self._chosen()
                if gone := [tasks.pop(name) for name in tasks.keys() - chosen]:
                    for task in gone:
                        task.cancel()
                    await asyncio.wait(gone)
                tried = {name: asyncio.Event() for name in chosen - tasks.keys()}
                for name, event in tried.items():
                    tasks[name] = group.create_task(self._watch_namespace(name, event, listed))
                if not self.synced.is_set():
                    for event in tried.values():
                        await event.wait()
                    self.synced.set()
                await self._selection_changed.wait()

    async def _watch_namespace(self, name: str, tried: asyncio.Event, needed: list[Reflector]) -> NoReturn:
        """Keeps a namespace in the cache, even through an outage. Only a lasting 403 takes it out."""
        reflectors = [Reflector(self._client, store, name) for store in self._per_namespace]
        failures = 0
        while True:
            try:
                await self._load_namespace(name, reflectors)
                logger.info("Running the jobs of %s", name or "all namespaces")
                needed += reflectors if name == _ALL else []
                failures = 0
                tried.set()
                async with asyncio.TaskGroup() as group:
                    for reflector in reflectors:
                        group.create_task(reflector.follow(self._settings.resync_seconds, name != _ALL))
            except* FAILURES as errors:
                if not failures or name == _ALL:
                    where, cause = name or "all namespaces", errors.exceptions[0]
                    logger.warning(
                        "Cannot read the jobs of %s, and leaves them until it can: %s", where, cause
                    )
                if name != _ALL:
                    tried.set()
            finally:
                self._unload_namespace(name)
            await back_off(failures)
            failures += 1

    async def _load_namespace(self, name: str, reflectors: list[Reflector]) -> None:
        """Commits all kinds at once, since a cached pod whose job is not cached would look like an orphan."""
        async with AsyncExitStack() as stack:
            listings = [await stack.enter_async_context(reflector.listed()) for reflector in reflectors]
            self._read.add(name)
            for reflector, listing in zip(reflectors, listings, strict=True):
                reflector.store.commit(listing)

    def _unload_namespace(self, name: str) -> None:
        if name in self._read:
            self._read.remove(name)
            for store in self._per_namespace:
                store.forget(name)


async def _first_list(reflector: Reflector) -> None:
    for failures in count():
        try:
            return await reflector.sync()
        except FAILURES as error:
            reflector.log_failure(error)
            await back_off(failures)


def _trim_namespace(namespace: Object) -> Object:
    return {"metadata": pick(namespace["metadata"], "name", "uid", "resourceVersion")}
