"""Which of its GPUs each of a pod's ranks gets."""

import random
from itertools import combinations, permutations
from types import SimpleNamespace

import pytest
import torch

from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.api.hardware.gpus import Gpu, NodeGpus, rank_order
from autostage.api.hardware.topology import Node
from autostage.runtime.launcher import launcher
from autostage.runtime.topology.visible import ordered_gpus
from autostage.runtime.worker.local_gpus import local_gpus
from tests.runtime import harness
from tests.runtime.topology.boards import CROSSED_PAIRS, CUBE_MESH, SWITCHED, matrix, record, uuid


def within(links, order, size):
    runs = [order[first : first + size] for first in range(0, len(order), size)]
    return {links[i][j] for run in runs for i, j in combinations(run, 2)}


def test_a_cube_mesh_gives_double_pairs_and_full_fours_however_it_is_numbered():
    for seed in range(40):
        node = record(CUBE_MESH).only(random.Random(seed).sample(range(8), 8))
        order = rank_order(node.grades(), 8)
        assert sorted(order) == list(range(8))
        assert (within(node.links, order, 2), within(node.links, order, 4)) == ({"NV2"}, {"NV1", "NV2"})


def test_the_worst_pair_is_as_good_as_brute_force_finds_on_any_four_of_a_cube_mesh():
    for given in combinations(range(8), 4):
        grades = record(CUBE_MESH).only(given).grades()
        best = max(min(within(grades, order, 2)) for order in permutations(range(4)))
        assert min(within(grades, rank_order(grades, 4), 2)) == best


def test_affinity_tells_the_sockets_apart_where_every_pair_reads_sys():
    node = NodeGpus(gpus=[Gpu(numa_node=i % 2) for i in range(6)], links=matrix(6, lambda i, j: "SYS"))
    assert rank_order(node.grades(), 6) == [0, 2, 4, 1, 3, 5]


def as_cuda_names(*gpus):
    return lambda: [uuid(gpu).removeprefix("GPU-") for gpu in gpus]


def test_only_the_gpus_that_cuda_offers_are_used_whatever_its_order(driver):
    driver(CROSSED_PAIRS)
    assert ordered_gpus(2, as_cuda_names(3, 0, 1)) == f"{uuid(1)},{uuid(3)}"


def failing(reason):
    def ask():
        raise UserError("no answer", reason)

    return ask


def test_the_given_order_stays_when_the_links_are_unknown_or_alike(driver):
    assert ordered_gpus(4, as_cuda_names(0, 1, 2, 3)) is None
    driver(SWITCHED, switched=True)
    assert ordered_gpus(8, lambda: pytest.fail("CUDA need not be asked")) is None
    driver(CROSSED_PAIRS, mig=[3])
    for cuda in (as_cuda_names(0, 1, 9), as_cuda_names(0, 1, 3), as_cuda_names(0), failing("RuntimeFailed")):
        assert ordered_gpus(2, cuda) is None
    with pytest.raises(UserError):
        ordered_gpus(2, failing(STOPPED))


def test_the_launchers_children_see_the_gpus_in_that_order(driver, monkeypatch):
    assignment = harness.job("language_models:language_model")
    harness.start(assignment.spec)
    driver(CROSSED_PAIRS)
    monkeypatch.setattr(launcher, "call", lambda _: as_cuda_names(3, 2, 1, 0)())
    assert launcher._gpu_environment(assignment, 4) == {}
    assignment.spec.devices.type = "gpu"
    task = {"a rank": ("tests.runtime.topology.boards:visible_devices", ())}
    seen = launcher._supervise(task, print, False, launcher._gpu_environment(assignment, 4))
    assert seen == [",".join(map(uuid, [0, 2, 1, 3]))]


def test_a_local_run_plans_for_the_links_of_the_visible_gpus(driver, monkeypatch):
    cards = [
        SimpleNamespace(major=7, minor=0, name="Tesla V100", total_memory=9, uuid=name)
        for name in as_cuda_names(2, 0)()
    ]
    monkeypatch.setattr(torch.cuda, "device_count", cards.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda index: (7 + index, 9))
    host = Node(name="local", free_devices=0, free_memory_bytes=0)
    unread = local_gpus(None, host)
    assert (unread.free_devices, unread.device_memory_bytes, unread.gpus) == (2, 7, None)
    driver(CROSSED_PAIRS)
    assert local_gpus(None, host).gpus.links == [["X", "NV4"], ["NV4", "X"]]
