"""One node's GPUs and the links between them, as the topology agent publishes them."""

import re
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator

from autostage.api.base import Contract, Versioned
from autostage.api.resources.job import GROUP

GPUS_ANNOTATION = f"{GROUP}/gpus"
"""On a Node. It holds a `NodeGpus` as JSON."""
MAX_GPUS = 64

LinkClass = Annotated[str, Field(pattern=r"^(X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS)$")]
"""The kind of link between two GPUs, as `nvidia-smi topo -m` spells it."""
_MAX_TEXT = 200
Text = Annotated[str, Field(max_length=_MAX_TEXT)]
Rate = Annotated[float, Field(gt=0, le=1e14)]

PCIE_CLASSES = ("SYS", "NODE", "PHB", "PXB", "PIX")
"""From the worst to the best."""
Grades = tuple[tuple[int, ...], ...]
"""A symmetric matrix of link quality. Higher is better: k for k NVLinks, and 0 or less for PCIe."""
GRADES = {name: index + 1 - len(PCIE_CLASSES) for index, name in enumerate(PCIE_CLASSES)} | {
    f"NV{count}": count for count in range(1, 100)
}


class Gpu(Contract):
    """One GPU of a node. A field is None if NVML or `nvidia-smi` did not report it."""

    product: Text | None = None
    uuid: Text | None = None
    memory_bytes: Annotated[int, Field(gt=0, le=2**50)] | None = None
    cpu_affinity: Text | None = None
    """Such as `0-15,32-47`."""
    numa_node: Annotated[int, Field(ge=0)] | None = None
    compute_capability: Text | None = None
    """Such as `9.0`."""
    mig: bool = False
    """It is divided into MIG slices. The other fields describe the whole GPU."""

    @property
    def locality(self) -> "Locality":
        return self.cpu_affinity, self.numa_node


Locality = tuple[str | None, int | None]


class NodeGpus(Versioned):
    """A node's GPUs and the matrix of links between them."""

    gpus: Annotated[list[Gpu], Field(min_length=1, max_length=MAX_GPUS)]
    links: list[list[LinkClass]]
    """`links[i][j]` joins GPUs i and j."""
    nvlink_bytes_per_second: Rate | None = None
    """One direction of one NVLink."""
    pcie_bytes_per_second: Rate | None = None
    """One direction of the slowest GPU's slot."""
    nvswitch: bool | None = None
    """Whether the NVLinks go through switches. `NV12` then means 12 links in all, shared between all
    peers."""
    unreadable_gpus: Annotated[int, Field(ge=0)] = 0
    """How many further GPUs the driver counts but cannot reach."""
    driver_version: Text | None = None
    cuda_version: Text | None = None
    """The newest CUDA release that the driver supports, such as `13.0`."""

    @model_validator(mode="after")
    def _check_square(self) -> Self:
        if {len(self.links), *map(len, self.links)} != {len(self.gpus)}:
            raise ValueError("links must have a row and a column for each GPU")
        return self

    def only(self, indices: Sequence[int]) -> Self:
        """Returns the same record for some of the GPUs, in the order given."""
        links = [[self.links[i][j] for j in indices] for i in indices]
        return self.model_copy(update={"gpus": [self.gpus[i] for i in indices], "links": links})

    def grades(self) -> Grades:
        return grade_links(self.links, [gpu.locality for gpu in self.gpus])


def product_words(name: str) -> set[str]:
    """Splits a GPU's name into words. `A100 80GB` matches each product that has both of its words."""
    return set(re.findall(r"[A-Z0-9]+", name.upper()))


def cpu_list(text: str) -> str | None:
    """Shortens a list of cores to fit `Gpu.cpu_affinity`. It is long where sockets have alternate cores."""
    return (text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 4].rpartition(",")[0] + ",...") or None


def grade_links(links: Sequence[Sequence[str]], localities: Sequence[Locality]) -> Grades:
    worst = GRADES["SYS"]
    sockets_known = len(set(localities)) > 1

    def grade(i: int, j: int) -> int:
        if i == j:
            return 0
        lower = min(GRADES.get(links[i][j], worst), GRADES.get(links[j][i], worst))
        # On some boards every pair reads SYS, and only the affinities tell the sockets apart.
        if lower == worst and sockets_known and localities[i] == localities[j] != (None, None):
            return GRADES["NODE"]
        return lower

    return tuple(tuple(grade(i, j) for j in range(len(links))) for i in range(len(links)))


def is_uniform(grades: Grades) -> bool:
    return len({grade for i, row in enumerate(grades) for grade in row[:i]}) <= 1


def rank_order(grades: Grades, ranks: int) -> list[int]:
    """Returns a GPU for each of a pod's ranks, so that consecutive ranks have fast links.

    Small groups of ranks count first, since tensor groups are the smallest and exchange the most. The order
    does not depend on the plan, so the planner costs the same order that the launcher will choose.
    """
    count = len(grades)
    if is_uniform(grades):
        return list(range(ranks))
    sizes = [size for size in range(2, ranks + 1) if ranks % size == 0]

    def merit(order: list[int]) -> list[tuple[int, int]]:
        pairs = [
            [pair for first in range(0, ranks, size) for pair in combinations(order[first : first + size], 2)]
            for size in sizes
        ]
        levels = [[grades[i][j] for i, j in level] for level in (*pairs, pairwise(order))]
        return [(min(level, default=0), sum(level)) for level in levels]

    candidates = []
    for start in range(min(count, max(1, 512 // count**2))):  # Every start up to 8 GPUs, fewer beyond.
        walk, left = [start], [gpu for gpu in range(count) if gpu != start]
        while left:
            walk.append(max(left, key=grades[walk[-1]].__getitem__))
            left.remove(walk[-1])
        candidates += [(walk[turn:] + walk[:turn])[:ranks] for turn in range(count)]
    return max(candidates, key=merit)
