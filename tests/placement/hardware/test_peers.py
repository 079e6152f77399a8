"""What the links inside a pod are taken to carry."""

import random
from itertools import combinations, pairwise, permutations

import pytest

from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.api.hardware.topology import Node, Topology
from autostage.placement.hardware import peers
from autostage.placement.hardware.link import LOOPBACK
from autostage.placement.hardware.node_devices import EFFICIENCY
from tests.runtime.topology.boards import CROSSED_PAIRS, CUBE_MESH, SWITCHED, TREE, matrix, record

GPUS = Topology(device_type="gpu", nodes=[])
A100, A40, V100 = "NVIDIA-A100-SXM4-80GB", "NVIDIA-A40", "Tesla-V100-SXM2-16GB"


def node(product, gpus, **fields):
    return Node(name="a", free_devices=8, free_memory_bytes=0, product=product, gpus=gpus, **fields)


def nominal(product, gpus, ranks, group):
    """In GB/s, as data sheets give it."""
    link = peers.peer_link(node(product, gpus), GPUS, ranks, group)
    return round(link.bytes_per_second / EFFICIENCY / 1e9, 1)


SOCKETS = NodeGpus(gpus=[Gpu(numa_node=i % 2) for i in range(4)], links=matrix(4, lambda i, j: "SYS"))
FOUR_WAY = record(matrix(4, lambda i, j: "NV4"))


@pytest.mark.parametrize(
    ("product", "gpus", "ranks", "group", "expected"),
    [
        (A100, record(SWITCHED), 8, 8, 300),
        (A100, record(SWITCHED), 2, 2, 300),
        (A100, record(SWITCHED, nvlink_bytes_per_second=20e9), 4, 4, 240),
        (A100, FOUR_WAY, 4, 4, 300),
        (A100, FOUR_WAY, 2, 2, 100),
        (A100, FOUR_WAY.model_copy(update={"nvswitch": True}), 4, 4, 100),
        (V100, record(CUBE_MESH), 8, 8, 150),
        (V100, record(CUBE_MESH), 8, 2, 50),
        (V100, record(CUBE_MESH), 8, 1, 50),
        (V100, record(CUBE_MESH), 2, 2, 8),
        (A40, record(CROSSED_PAIRS), 4, 2, 56),
        (A40, record(CROSSED_PAIRS), 4, 4, 26.7),
        (A40, record(CROSSED_PAIRS), 2, 2, 26.7),
        (A40, record(TREE), 8, 2, 32),
        (A40, record(TREE, pcie_bytes_per_second=8e9), 8, 2, 8),
        (A40, SOCKETS, 4, 2, 26.7),
        (A40, SOCKETS, 4, 4, 16),
        (A40, record(SOCKETS.links), 4, 2, 16),
        (A100, None, 8, 8, 300),
        (A40, None, 2, 2, 16),
        (A40, record([["X"]]), 2, 2, 16),
    ],
)
def test_known_boards(product, gpus, ranks, group, expected):
    assert nominal(product, gpus, ranks, group) == expected


def most_rings(spare, rings):
    """Exhaustively, where each ring is a list of links."""
    best = 0
    for index, ring in enumerate(rings):
        if all(spare[link] for link in ring):
            left = {link: count - (link in ring) for link, count in spare.items()}
            best = max(best, 1 + most_rings(left, rings[index:]))
    return best


@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_rings_on_part_of_a_cube_mesh_match_brute_force(size):
    for given in combinations(range(8), size):
        part = record(CUBE_MESH).only(given)
        spare = {
            (i, j): {"NV1": 1, "NV2": 2}.get(part.links[i][j], 0) for i, j in combinations(range(size), 2)
        }
        tours = [(0, *rest, 0) for rest in permutations(range(1, size)) if rest[0] < rest[-1]]
        rings = most_rings(spare, [[tuple(sorted(step)) for step in pairwise(tour)] for tour in tours])
        assert nominal(V100, part, size, size) == (2 * 25 * rings or 8), given


def test_slices_shares_and_cpus_have_no_fast_link():
    whole = node(A100, record(SWITCHED))
    assert peers.peer_link(whole, Topology(device_type="cpu", nodes=[]), 2, 2) == LOOPBACK
    for change in ({"shared_by": 2}, {"product": f"{A100}-MIG-1g.10gb"}):
        assert peers.peer_link(whole.model_copy(update=change), GPUS, 2, 2) == LOOPBACK


def test_like_nodes_share_one_search(monkeypatch):
    first = nominal(V100, record(CUBE_MESH), 6, 3)
    monkeypatch.setattr(peers, "_ring", lambda *_: pytest.fail("searched again"))
    assert nominal(V100, NodeGpus.from_json(record(CUBE_MESH).model_dump_json()), 6, 3) == first


@pytest.mark.parametrize("count", [16, 64])
def test_a_nonsensical_record_still_gets_an_answer(count):
    choose = random.Random(count).choice
    links = [[choose(["X", "NV1", "NV99", "PIX", "SYS"]) for _ in range(count)] for _ in range(count)]
    for ranks, group in [(count, count), (count, 2), (count // 2, 4), (1, 1), (7, 9), (7, 3)]:
        assert nominal(A40, record(links, nvswitch=False), ranks, group) >= 14


def test_a_board_with_many_paths_and_no_ring_falls_back_to_pcie():
    unequal_sides = matrix(15, lambda i, j: "NV1" if i < 7 <= j else "SYS")
    assert nominal(V100, record(unequal_sides, nvswitch=False), 15, 15) == 8
