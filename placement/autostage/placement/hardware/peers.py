"""The links between the GPUs of one pod."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, pairwise
from math import comb
from typing import NamedTuple

from autostage.api.hardware.gpus import GRADES, Grades, Locality, grade_links, is_uniform, rank_order
from autostage.api.hardware.topology import Node, Topology
from autostage.placement.hardware.gpu_catalogue import nvlink_bytes_per_second
from autostage.placement.hardware.link import LOOPBACK, Link, link_of
from autostage.placement.hardware.node_devices import EFFICIENCY, gpu_kinds_of

_LATENCY_SECONDS = 10e-6
_PCIE_SHARES = {"PIX": 1, "PXB": 1, "PHB": 5 / 6, "NODE": 5 / 6, "SYS": 1 / 2}
"""The fraction of a slot's rate that two GPUs get, by `nvidia-smi topo`'s name for their connection."""
_SHARE_OF_GRADE = {GRADES[name]: share for name, share in _PCIE_SHARES.items()}
_MOST_DIRECT_NVLINKS = 18
"""On one GPU. A row of the matrix that adds up to more is counting the same links through a switch."""
_MOST_SUBSETS = comb(8, 4)
_MOST_SEARCHED_GPUS = 16
_RING_SEARCH_STEPS = 2000


class _Route(NamedTuple):
    """A route inside a node, without rates, so that one search serves every product."""

    nvlinks: int
    pcie_share: float
    """The fraction of a PCIe slot's rate that it gets if it has no NVLink."""


def peer_link(node: Node, topology: Topology, ranks: int, group: int) -> Link:
    """Returns each rank's link in a pod of `ranks`, while every `group` consecutive ranks form a ring.

    With a `group` of one, it is the slowest link from any rank to the next.
    """
    measured = topology.inner_links_of(node)
    # MIG slices and shared GPUs communicate through the host's memory.
    if topology.device_type == "cpu" or not gpu_kinds_of(node, topology)[0].whole:
        return link_of(measured.message, LOOPBACK)
    nominal = _nominal(node, topology, ranks, group)
    if measured.ring is None:
        return nominal
    # One ring was measured, and the wiring tells how other groups compare with it.
    expected = _nominal(node, topology, measured.ring_ranks, measured.ring_ranks)
    scale = measured.ring.bytes_per_second / expected.bytes_per_second
    if measured.ring_ranks < max(ranks, len(node.gpus.gpus) if node.gpus else 0):
        scale = min(scale, 1)  # The probe may have been given the best-linked GPUs.
    return Link(nominal.bytes_per_second * scale, measured.ring.latency_seconds)


def _nominal(node: Node, topology: Topology, ranks: int, group: int) -> Link:
    cards = gpu_kinds_of(node, topology)
    record, ranks = node.gpus, max(ranks, 2)
    if record and any(gpu.mig for gpu in record.gpus):
        record = record.only([index for index, gpu in enumerate(record.gpus) if not gpu.mig])
    pcie = min(card.sheet.pcie_gigabytes_per_second for card in cards) * 1e9
    if record is None or len(record.gpus) < ranks:
        nvlink = min(card.sheet.nvlink_gigabytes_per_second for card in cards) * 1e9
        return Link((nvlink or pcie * _PCIE_SHARES["SYS"]) * EFFICIENCY, _LATENCY_SECONDS)
    pcie = record.pcie_bytes_per_second or pcie
    nvlink = record.nvlink_bytes_per_second or min(
        nvlink_bytes_per_second(card.product, topology.catalogue) for card in cards
    )
    grades = _grades(tuple(map(tuple, record.links)), tuple(gpu.locality for gpu in record.gpus))
    routes = _routes(grades, record.nvswitch, ranks, min(group, ranks))
    rate = min(route.nvlinks * nvlink or route.pcie_share * pcie for route in routes)
    return Link(rate * EFFICIENCY, _LATENCY_SECONDS)


@lru_cache(maxsize=256)
def _grades(links: tuple[tuple[str, ...], ...], localities: tuple[Locality, ...]) -> Grades:
    return grade_links(links, localities)


@lru_cache(maxsize=4096)
def _routes(grades: Grades, nvswitch: bool | None, ranks: int, group: int) -> frozenset[_Route]:
    """Returns the routes of every group, on whichever GPUs the pod may be given."""
    count = len(grades)
    if nvswitch is None:
        nvswitch = any(sum(grade for grade in row if grade > 0) > _MOST_DIRECT_NVLINKS for row in grades)
    if count > _MOST_SEARCHED_GPUS or (comb(count, ranks) > _MOST_SUBSETS and not is_uniform(grades)):
        # No group can do worse than its worst pair.
        return frozenset(_pair(grade) for i, row in enumerate(grades) for grade in row[:i])
    subsets = [range(ranks)] if is_uniform(grades) else combinations(range(count), ranks)
    groups = set[Grades]()
    for given in {_among(grades, subset) for subset in subsets}:
        order = _order(given)
        runs = (
            [order[first : first + group] for first in range(0, ranks, group)]
            if group > 1
            else pairwise(order)
        )
        groups.update(_among(given, run) for run in runs if len(run) > 1)
    return frozenset(_ring(members, nvswitch) for members in groups)


@lru_cache(maxsize=4096)
def _order(grades: Grades) -> Sequence[int]:
    return rank_order(grades, len(grades))


def _among(grades: Grades, gpus: Sequence[int]) -> Grades:
    return tuple(tuple(grades[i][j] for j in gpus) for i in gpus)


def _pair(grade: int) -> _Route:
    return _Route(grade, 0) if grade > 0 else _Route(0, _SHARE_OF_GRADE[grade])


def _ring(grades: Grades, nvswitch: bool) -> _Route:
    if len(grades) > 2 and not nvswitch and (rings := _nvlink_rings(grades)):
        return _Route(2 * rings, 0)  # Each carries one ring in each direction.
    return _pair(min(grades[i - 1][i] for i in range(len(grades))))


def _nvlink_rings(grades: Grades) -> int:
    """How many rings through all the GPUs fit side by side on direct links. It may miss some."""
    spare = [[max(grade, 0) for grade in row] for row in grades]
    steps = _RING_SEARCH_STEPS

    def close(path: list[int]) -> list[int] | None:
        nonlocal steps
        steps -= 1
        links = spare[path[-1]]
        if len(path) == len(spare):
            return path if links[path[0]] else None
        onward = (gpu for gpu, count in enumerate(links) if count and gpu not in path)
        for gpu in sorted(onward, key=links.__getitem__, reverse=True):
            if steps > 0 and (ring := close([*path, gpu])):
                return ring
        return None

    rings = 0
    while ring := close([0]):
        rings += 1
        for one, other in pairwise([*ring, ring[0]]):
            spare[one][other] -= 1
            spare[other][one] -= 1
    return rings
