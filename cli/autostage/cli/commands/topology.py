"""`autostage topology`, which shows a node's GPUs and their links."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from autostage.api.encoding.units import format_bytes
from autostage.api.hardware.gpus import NodeGpus, is_uniform, rank_order
from autostage.cli.options import OutputFormat
from autostage.runtime.topology.nvml import read_gpus
from autostage.runtime.topology.smi_matrix import read_matrix

_MEANINGS = {
    "NV": "that many NVLinks",
    "PIX": "PCIe, through one switch at most",
    "PXB": "PCIe, through several switches",
    "PHB": "PCIe, through a CPU's host bridge",
    "NODE": "PCIe, between the host bridges of one NUMA node",
    "SYS": "PCIe, between NUMA nodes",
}


def topology(
    from_file: Annotated[
        Path | None,
        typer.Option(metavar="TOPO.txt", help="Read saved `nvidia-smi topo -m` output, not this machine."),
    ] = None,
    output: Annotated[
        OutputFormat, typer.Option("--output", "-o", help="How to print the GPUs.")
    ] = OutputFormat.TABLE,
) -> None:
    """Show one node's GPUs and the links between them."""
    node = read_matrix(from_file) if from_file else read_gpus()
    if output == OutputFormat.JSON:
        print(node.model_dump_json(indent=2))
    else:
        print(*_table(node), "", *_remarks(node), sep="\n")


def _table(node: NodeGpus) -> Iterator[str]:
    """Yields plain columns, because a matrix that is wrapped or cropped to the terminal is unreadable."""
    names = [f"GPU{index}" for index in range(len(node.gpus))]
    details = {
        "Product": [f"{gpu.product or 'GPU'} (MIG)" if gpu.mig else gpu.product for gpu in node.gpus],
        "Memory": [format_bytes(gpu.memory_bytes) if gpu.memory_bytes else None for gpu in node.gpus],
        "NUMA": [None if gpu.numa_node is None else str(gpu.numa_node) for gpu in node.gpus],
        "CPUs": [gpu.cpu_affinity for gpu in node.gpus],
    }
    columns = [["", *names]]
    columns += [[name, *(row[index] for row in node.links)] for index, name in enumerate(names)]
    columns += [[title, *(cell or "-" for cell in cells)] for title, cells in details.items() if any(cells)]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _remarks(node: NodeGpus) -> Iterator[str]:
    present = {link.rstrip("0123456789") for row in node.links for link in row}
    for name, meaning in _MEANINGS.items():
        if name in present:
            yield f"{'NV#' if name == 'NV' else name:<5} {meaning}"
    if rate := node.nvlink_bytes_per_second:
        route = ", through NVSwitch" if node.nvswitch else ""
        yield f"One NVLink carries {rate / 1e9:.3g} GB/s each way{route}."
    if rate := node.pcie_bytes_per_second:
        yield f"The slowest PCIe slot carries {rate / 1e9:.3g} GB/s each way."
    if node.unreadable_gpus:
        yield f"GPUs left out because they do not answer: {node.unreadable_gpus}. See what `nvidia-smi` says."
    if len(node.gpus) == 1:
        yield "One GPU, so there are no links."
    elif not is_uniform(grades := node.grades()):
        order = ", ".join(map(str, rank_order(grades, len(grades))))
        yield f"A pod with all of these GPUs gives them to its ranks in the order {order}."
