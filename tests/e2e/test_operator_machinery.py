"""The Lease, the lists and the watches, against the real API server."""

import asyncio
import json
import tracemalloc
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from autostage.operator.__main__ import running
from autostage.operator.core.job import Job
from autostage.operator.core.objects import UID_LABEL, key_of, name_of
from autostage.operator.core.settings import Settings
from autostage.operator.kube import reflector
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import CONFIG_MAPS, ApiError, connect
from autostage.operator.kube.informers import Informers
from autostage.operator.kube.lease import Lease, LeaseLost
from autostage.operator.kube.reflector import Reflector
from tests.e2e.accounts import call, kubeconfig_of
from tests.operator.fixtures import manifest


def test_one_copy_acts_at_a_time_and_one_that_was_replaced_stops(namespace):
    kubeconfig, key = namespace.need_sandbox().kubeconfig, (namespace.namespace, "lease")

    async def scenario():
        async with connect(kubeconfig) as client, connect(kubeconfig) as gated:
            first, restarted, second, third = (Lease(client, key, name, 3) for name in ("a", "a", "b", "c"))
            gated.may_write = restarted.is_held
            await first.acquire()
            await restarted.acquire()
            assert not restarted.standing_by
            await second.acquire()
            assert second.is_held() and not restarted.is_held()
            with pytest.raises(ApiError, match="Lease"):
                await gated.request("POST", CONFIG_MAPS.path(key[0]), {"metadata": {"name": "late"}})
            with pytest.raises(LeaseLost):
                await restarted.keep()
            await second.release()
            await third.acquire()
            assert third.is_held() and not second.is_held()

    asyncio.run(scenario())


def labelled(name, job=None, **data):
    metadata = job.child_metadata(name) if job else {"name": name, "labels": {UID_LABEL: "none"}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def suspended(namespace, name="job", **spec):
    namespace.kubectl("create", "-f", "-", stdin=json.dumps(manifest(name, suspend=True, **spec)))
    return Job(namespace.get("autoparalleljobs", name))


def listed(namespace, store):
    call(namespace.env["KUBECONFIG"], lambda client: Reflector(client, store, namespace.namespace).sync())
    return sorted(map(name_of, store.all()))


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def watching(kubeconfig, **settings):
    async with connect(Path(kubeconfig)) as client:
        watches = Informers(client, cache := Cache(), Settings(runtime_image="none", **settings))
        async with running(watches.run()):
            await until(watches.synced.is_set)
            yield cache


def test_a_resync_mends_what_a_silent_watch_missed(namespace):
    job, store = suspended(namespace), Cache().config_maps
    namespace.apply(labelled("old", job))
    assert listed(namespace, store) == ["old"]
    namespace.kubectl("delete", "configmap", "old")
    namespace.apply(labelled("new", job))
    assert listed(namespace, store) == ["new"]


def test_a_list_overrules_versions_from_before_a_restore(namespace):
    job, store = suspended(namespace), Cache().config_maps
    namespace.apply(*(labelled(name, job, progress="restored") for name in ("edited", "deleted")))
    edited, deleted = (namespace.get("configmaps", name) for name in ("edited", "deleted"))

    def later(item, **metadata):
        metadata = item["metadata"] | {"resourceVersion": str(10**12)} | metadata
        return item | {"metadata": metadata, "data": {"progress": "lost"}}

    store.put(later(edited))
    store.put(later(edited, name="added", uid="added"))
    store.drop(later(deleted))
    assert listed(namespace, store) == ["deleted", "edited"]
    assert [item["data"] for item in store.all()] == [{"progress": "restored"}] * 2
    namespace.apply(labelled("deleted", job, progress="on"))
    store.put(namespace.get("configmaps", "deleted"))
    assert store.get(key_of(deleted))["data"] == {"progress": "on"}


def test_config_maps_that_no_job_owns_take_no_memory(namespace):
    job, store, size_bytes = suspended(namespace), Cache().config_maps, 10**6

    async def fill(client):
        for index in range(30):
            item = labelled(f"bulk-{index}", graph=f"{index}" + "x" * size_bytes)
            await client.request("POST", CONFIG_MAPS.path(namespace.namespace), item)

    call(namespace.env["KUBECONFIG"], fill)
    namespace.apply(labelled("owned", job))
    tracemalloc.start()
    try:
        assert listed(namespace, store) == ["owned"]
        assert tracemalloc.get_traced_memory()[1] < 10 * size_bytes
    finally:
        tracemalloc.stop()
    namespace.patch("configmap", "owned", {"metadata": {"ownerReferences": None}})
    store.put(namespace.get("configmaps", "owned"))
    assert not store.all()


def test_a_job_that_is_nested_too_deeply_for_python_stops_no_list(namespace):
    suspended(namespace, "usual")
    text = json.dumps(manifest("deep", suspend=True, params={"a": "HERE"}))
    namespace.kubectl("create", "-f", "-", stdin=text.replace('"HERE"', "[" * 3000 + "]" * 3000))
    assert "usual" in listed(namespace, Cache().jobs)


def test_a_namespace_that_cannot_be_read_is_left_out_alone_until_it_can(namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(reflector, "RETRY_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(reflector, "WATCH_SECONDS", 1)
    blue, subject = namespace.namespace, f"--serviceaccount={namespace.namespace}:default"
    for_jobs = ("create", "rolebinding", "jobs", "--clusterrole=autostage-operator-jobs", subject)

    async def scenario(green):
        key, misread = (green.namespace, "job"), []
        async with watching(account, watch_namespaces=[blue, key[0], "absent"]) as cache:
            cache.jobs.listeners.append(lambda old, new: new or misread.append(cache.watches(key[0])))
            assert [cache.watches(name) for name in (blue, key[0], "absent")] == [True, False, False]
            for _ in range(2):
                green.kubectl(*for_jobs)
                await until(lambda: cache.watches(key[0]))
                assert cache.jobs.get(key)
                green.kubectl("delete", "rolebinding", "jobs")
                await until(lambda: not cache.watches(key[0]))
                cache.put(green.get("autoparalleljobs", "job"))  # as the answer to a late write
                assert not cache.jobs.get(key)
            suspended(namespace)
            await until(lambda: cache.jobs.get((blue, "job")))
        assert misread and not any(misread)

    namespace.kubectl("create", "clusterrolebinding", blue, "--clusterrole=autostage-operator", subject)
    try:
        namespace.kubectl(*for_jobs)
        account = kubeconfig_of(namespace, "default", tmp_path)
        with namespace.fresh_namespace() as green:
            suspended(green)
            asyncio.run(scenario(green))
    finally:
        namespace.kubectl("delete", "clusterrolebinding", blue)


def test_namespaces_come_and_go_with_their_label(namespace):
    key = suspended(namespace).key
    label = ("label", "namespace", key[0])

    async def scenario():
        async with watching(namespace.env["KUBECONFIG"], namespace_selector=f"team={key[0]}") as cache:
            assert not cache.jobs.all() and cache.nodes.all()
            for _ in range(2):
                namespace.kubectl(*label, f"team={key[0]}")
                await until(lambda: cache.watches(key[0]))
                assert cache.jobs.get(key) and not cache.watches("default")
                namespace.kubectl(*label, "team-")
                await until(lambda: not cache.watches(key[0]))
                assert not cache.jobs.all()
        async with watching(namespace.env["KUBECONFIG"], system_namespaces=["test-*"]) as cache:
            assert cache.watches("default") and not cache.watches(key[0]) and not cache.jobs.get(key)

    asyncio.run(scenario())
