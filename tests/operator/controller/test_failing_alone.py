"""One bad job or node fails alone, and no tenant's objects fill the operator's memory."""

import asyncio
import json
import tracemalloc

import pytest

from autostage.api.errors import UserError
from autostage.api.manifests.reading import parse_job
from autostage.operator.accounting import node_table
from autostage.operator.admission import loop, snapshot_builder
from autostage.operator.controller import reconciler
from autostage.operator.kube import graphs
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import ApiError
from tests.operator.fixtures import graph, job_of, manifest, template

A4 = ("A100", 4)


@pytest.mark.parametrize(
    ("shape", "field"),
    [
        (template({"securityContext": {"capabilities": ["IPC_LOCK"]}}), "capabilities"),
        (template({"securityContext": {"capabilities": {"add": "IPC_LOCK"}}}), "capabilities.add"),
        (template({"ports": [{"containerPort": [1]}]}), "containerPort"),
        (template(volumes=[{"name": "v", "persistentVolumeClaim": "runs"}]), "persistentVolumeClaim"),
        (template(terminationGracePeriodSeconds="60"), "terminationGracePeriodSeconds"),
        (template(securityContext={"runAsUser": "root"}), "runAsUser"),
        ({"metadata": {"finalizers": "mine"}}, "finalizers"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(miniature, shape, field):
    with pytest.raises(UserError, match=rf"spec\.template\..*{field}: must be"):
        parse_job(manifest(template=shape))
    world = miniature(A4)
    world.submit("a/typo", 1, template=shape)
    status = world.job("a/typo").status
    assert status.phase == "Failed" and field in status.message


def failing_on(name_of, original):
    def function(*arguments):
        if "odd" in name_of(*arguments):
            raise OverflowError("absurd")
        return original(*arguments)

    return function


@pytest.mark.parametrize(
    ("owner", "name", "name_of"),
    [
        (reconciler, "decide", lambda seen: seen.job.name),
        (snapshot_builder.SnapshotBuilder, "_gang", lambda _, workload, *rest: workload.job.name),
        (loop, "schedule", lambda snapshot: [gang.name[1] for gang in snapshot.gangs]),
        (loop.CurveUpdater, "update", lambda _, workload: workload.job.name),
    ],
    ids=["reconciling", "the snapshot", "the scheduler", "the scaling curve"],
)
def test_an_exception_becomes_its_jobs_status_and_the_others_start(
    miniature, monkeypatch, owner, name, name_of
):
    world = miniature(A4, max_traces_per_namespace=1)
    world.survives_errors = True
    monkeypatch.setattr(owner, name, failing_on(name_of, getattr(owner, name)))
    world.submit("a/odd", 1)
    world.submit("a/plain", 1)
    world.advance(10, ticks=2)
    assert (world.sizes(), world.reason("a/odd")) == ({"plain": 1}, "InternalError")
    assert "absurd" in world.job("a/odd").status.message

    monkeypatch.undo()
    world.add(("a", "odd"))
    world.advance(400, ticks=4)
    assert world.sizes() == {"plain": 1, "odd": 1}


def test_a_node_that_cannot_be_read_is_left_out(miniature, monkeypatch):
    unreadable = failing_on(lambda node, _: node["metadata"]["name"].replace("n0", "odd"), node_table.gpus_of)
    monkeypatch.setattr(node_table, "gpus_of", unreadable)
    world = miniature(A4, A4)
    world.submit("a/job", 4)
    assert world.job("a/job").status.plan.devices_by_node == {"n1": 4}


def test_large_objects_take_bounded_memory():
    job, cache = job_of(), Cache()

    def put(store, index, **fields):
        large = {"annotations": {"note": "x" * 200_000}, "uid": str(index), "resourceVersion": "1"}
        item = {"metadata": job.child_metadata(f"item-{index}") | large, **fields}
        store.put(json.loads(json.dumps(item)))

    tracemalloc.start()
    for index in range(100):
        text = f"{index}" + "x" * 500_000
        put(cache.config_maps, index, data={"graph": text, "progress": text})
        put(cache.jobs, index, spec=job.raw["spec"] | {"params": {"text": text}})
        put(cache.pods, index, spec={"containers": [{"name": "trainer", "args": [text]}]})
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < graphs.KEPT_BYTES + 4 * 2**20
    assert len(cache.config_maps.all()) == len(cache.jobs.all()) == len(cache.pods.all()) == 100


def test_a_spec_past_the_limit_is_refused(miniature):
    world = miniature(A4)
    world.submit("a/job", 1, params={"text": "x" * 200_000})
    assert "the limit is 128 KiB" in world.job("a/job").status.condition("Failed").message


def test_a_graph_that_is_no_longer_in_memory_is_read_again(miniature, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT_BYTES", 0)
    world = miniature(A4)
    world.submit("a/job", 2, model=graph(layers=3))
    assert world.sizes() == {"job": 2}
    with pytest.raises(graphs.GraphGone):
        asyncio.run(graphs.GraphCache().read(world, ("a", world.job("a/job").report_name), "another"))


def test_a_denied_finalizer_patch_keeps_no_pod_running_and_is_shown(miniature):
    world = miniature(A4)
    world.submit("a/job", 2)
    world.survives_errors, usual = True, world.patch

    async def denied(*_):
        raise ApiError(403, "pods may not be updated")

    world.patch, raw = denied, world.job("a/job").raw
    world.put(
        raw | {"metadata": raw["metadata"] | {"generation": 2}, "spec": raw["spec"] | {"suspend": True}}
    )
    world.settle()
    status = world.job("a/job").status
    assert status.phase == "Suspended" and "pods may not be updated" in status.warnings[0]
    assert all("deletionTimestamp" in pod["metadata"] for pod in world.pods_of("a/job"))
    world.patch = usual
    world.advance(20, ticks=2)
    assert world.job("a/job").status.warnings is None
