"""Boards for the tests, as matrices, as nvidia-smi would print them, and as the fake driver reads them."""

import os

from autostage.api.hardware.gpus import Gpu, NodeGpus


def matrix(count, link):
    return [["X" if i == j else link(min(i, j), max(i, j)) for j in range(count)] for i in range(count)]


def _cube(i, j):
    """Two fully linked fours, joined corner to corner. The double links form one ring."""
    if (i, j) in {(0, 1), (1, 2), (2, 3), (3, 7), (6, 7), (5, 6), (4, 5), (0, 4)}:
        return "NV2"
    return "NV1" if i // 4 == j // 4 or j - i == 4 else "SYS"


CUBE_MESH = matrix(8, _cube)
SWITCHED = matrix(8, lambda i, j: "NV12")
TREE = matrix(8, lambda i, j: {1: "PIX", 2: "PXB", 3: "PHB", 4: "NODE"}.get(i ^ j, "SYS"))
CROSSED_PAIRS = matrix(4, lambda i, j: "NV4" if j - i == 2 else "NODE")


def record(links, **fields):
    return NodeGpus(gpus=[Gpu()] * len(links), links=links, **fields)


def printed(links, nics=2):
    count = len(links)
    names = [f"GPU{i}" for i in range(count)] + [f"mlx5_{i}" for i in range(nics)]
    lines = ["\t".join(["", *names, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"])]
    for i, name in enumerate(names):
        cells = [" X " if i == j else links[i][j] if max(i, j) < count else "PHB" for j in range(len(names))]
        affinity = ["0-19,40-59", "0"] if 2 * i < count else ["20-39,60-79", "1"]
        lines.append("\t".join([name, *cells, *([*affinity, "", "N/A"] if i < count else [""])]))
    return "\n".join([*lines, "", "Legend:", "", "  X    = itself", ""])


def driven(links, *, switched=False, hidden=0, lost=(), mig=(), mood="normal"):
    """The value of FAKE_NVML. `hidden` GPUs at the end are outside the container."""
    levels = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40}
    counts = [[int(link[2:]) if link.startswith("NV") else 0 for link in row] for row in links]
    numbers = [len(links), hidden, counts[0][1] if switched else 0]
    numbers += [sum(1 << gpu for gpu in gpus) for gpus in (lost, mig)]
    numbers.append(["normal", "sparse", "old", "hung"].index(mood))
    for row, row_counts in zip(links, counts, strict=True):
        for link, count in zip(row, row_counts, strict=True):
            numbers += [0 if switched else count, levels.get(link, 50)]
    return " ".join(map(str, numbers))


def uuid(gpu):
    return f"GPU-{gpu:08x}-aaaa"


def visible_devices(_launcher):
    """A task for a child of the launcher."""
    return os.environ.get("CUDA_VISIBLE_DEVICES")
