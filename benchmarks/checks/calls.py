"""The log of calls to the checks, which the job's processes write and the benchmark reads."""

import os
from pathlib import Path
from typing import NamedTuple

LOG_VARIABLE, SKIP_VARIABLE = "CHECKS_LOG", "CHECKS_SKIPPED"


class Call(NamedTuple):
    """One timed call to a check."""

    check: str
    began: float
    """By `time.monotonic`, which all processes share."""
    seconds: float

    def append_to(self, descriptor: int) -> None:
        os.write(descriptor, "\t".join(map(str, self)).encode() + b"\n")


def read_calls(log: Path) -> list[Call]:
    rows = (line.split("\t") for line in log.read_text().splitlines())
    return [Call(check, float(began), float(seconds)) for check, began, seconds in rows]
