"""Reads saved `nvidia-smi topo -m` output. Cells are split on any blank, since pasting loses tabs."""

import codecs
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import GRADES, MAX_GPUS, Gpu, NodeGpus, cpu_list

_MAX_BYTES = 2**20
# Pasting often drops or replaces the escape character, and leaves the rest of the sequence.
_STYLE = re.compile(r"(?:\x1b|\^\[|\ufffd)?\[[0-9;]*m|\x1b\[[0-9;?]*[A-Za-z]")
_GPU = re.compile(r"GPU\d+")
_CPU_LIST = re.compile(r"\d{1,6}(-\d{1,6})?(,\d{1,6}(-\d{1,6})?)*")
_AFFINITY_COLUMN = re.compile(r"CPU Affinity|NUMA Affinity|GPU NUMA ID")
_OLD_NAMES = {"SOC": "SYS"}


class _Malformed(Exception):
    pass


class _Row(NamedTuple):
    line: int
    links: list[str]
    rest: list[str]
    """The cells after the links, less the empty ones."""


def read_matrix(path: Path) -> NodeGpus:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    # Windows PowerShell's `>` writes UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if len(data) > _MAX_BYTES:
            raise _Malformed("it is over 1 MiB, far more than any GPU matrix")
        return _parse(data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
    except _Malformed as error:
        raise UserError(f"{path}: {error}; save the whole output of `nvidia-smi topo -m`") from None


def _parse(text: str) -> NodeGpus:
    text = _STYLE.sub("", text)
    lines = [(number, line.split()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    start = _find_header(lines, text)
    header = lines[start][1]
    names = list(takewhile(lambda cell: cell not in ("CPU", "NUMA"), header))
    columns = _AFFINITY_COLUMN.findall(" ".join(header[len(names) :]))
    body = lines[start + 1 :]
    gpus = range(len(list(takewhile(_GPU.fullmatch, names))))
    if len(gpus) > MAX_GPUS:
        raise _Malformed(f"it has {len(gpus)} GPUs, and a node may have {MAX_GPUS}")
    rows = [_row(names, index, body) for index in gpus]
    for line, (label, *_) in body[len(gpus) : len(gpus) + 1]:
        if _GPU.fullmatch(label):
            raise _Malformed(f"line {line} is a row for {label:.20}, which has no column left")
        # People drop the NICs' rows and keep their columns. Once those rows start, they must be whole.
        if any(name.startswith(label) for name in names[len(gpus) :]):
            for index in range(len(gpus), len(names)):
                _row(names, index, body)
    for i in gpus:
        for j in gpus:
            if rows[i].links[j] != rows[j].links[i]:
                raise _Malformed(
                    f"{names[i]} to {names[j]} is {rows[i].links[j]} on line {rows[i].line}, but "
                    f"{rows[j].links[i]} on line {rows[j].line}, so it was edited or cut short"
                )
    if rows[-1].line == len(text.splitlines()) and text[-1] not in "\r\n":
        _check_last_row(rows, columns)
    return NodeGpus(
        gpus=[_gpu(row.rest, columns) for row in rows],
        links=[row.links[: len(gpus)] for row in rows],
    )


def _find_header(lines: list[tuple[int, list[str]]], text: str) -> int:
    found = [
        index
        for index, (_, cells) in enumerate(lines)
        if cells[0] == "GPU0" and not any(cell == "X" or cell in GRADES for cell in cells)
    ]
    # A lone `GPU0` is a row that was cut short, unless nothing else could be the header.
    found = [index for index in found if len(lines[index][1]) > 1] or found[:1]
    if len(found) > 1:
        first, second = (lines[index][0] for index in found[:2])
        raise _Malformed(f"it holds more than one matrix (lines {first} and {second}), and one node has one")
    if found:
        return found[0]
    if not lines:
        raise _Malformed("it is empty")
    raise _Malformed("it is not text" if "\0" in text else "no line starts the matrix with a GPU0 column")


def _row(names: list[str], index: int, body: list[tuple[int, list[str]]]) -> _Row:
    name = names[index]
    if index >= len(body):
        raise _Malformed(f"it is cut short before the row for {name:.20}")
    line, (label, *cells) = body[index]
    if label != name:
        raise _Malformed(f"the row for {name:.20} is missing: line {line} starts with {label[:20]!r}")
    links = [_OLD_NAMES.get(cell, cell) for cell in cells[: len(names)]]
    if len(links) < len(names):
        raise _Malformed(f"line {line} is cut short: {name:.20} has {len(links)} of {len(names)} links")
    for column, link in enumerate(links):
        if link != "X" if column == index else link not in GRADES:
            wanted = "X" if column == index else "a link class such as NV4, PIX or SYS"
            raise _Malformed(f"line {line} has {link[:20]!r} under {names[column]:.20}, and needs {wanted}")
    return _Row(line, links, cells[len(names) :])


def _check_last_row(rows: list[_Row], columns: list[str]) -> None:
    """The file ends inside this row, which is fine only if nothing seems to be missing from it."""
    rest = rows[-1].rest
    if not columns or (rest[-1:] == ["N/A"] and len(rest) >= len(rows[0].rest)):
        return
    mine = " ".join(rest)
    longer = (" ".join(row.rest) for row in rows if row.rest != rest)
    if (
        len(rest) < len(columns)
        or rest[0].isdecimal()
        or not _CPU_LIST.fullmatch(rest[-1])
        or any(other.startswith(mine) for other in longer)
    ):
        raise _Malformed(f"line {rows[-1].line} is cut short in its affinity columns")


def _gpu(rest: list[str], columns: list[str]) -> Gpu:
    if len(rest) < len(columns) and rest and rest[0].isdecimal() and "NUMA Affinity" in columns:
        rest = ["", *rest]  # The empty cell is the CPUs', as in a container that has none of them.
    cells = dict(zip(columns, rest, strict=False))
    cores, numa = cells.get("CPU Affinity", ""), cells.get("NUMA Affinity", "")
    return Gpu(
        cpu_affinity=cpu_list(cores) if _CPU_LIST.fullmatch(cores) else None,
        numa_node=int(numa) if re.fullmatch(r"\d{1,6}", numa) else None,
    )
