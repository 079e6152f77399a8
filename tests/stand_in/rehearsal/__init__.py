"""Runs a plan's ranks at full size, one at a time, on a stand-in GPU whose large tensors hold no values.

The product's own trainer takes two steps. Autograd, autocast, DDP and FSDP are torch's; only the large
kernels and the peers are left out. So it shows memory, FLOPs and bytes. It says nothing about numbers,
time, fragmentation, or what a kernel or NCCL allocates for itself.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from tempfile import NamedTemporaryFile

from autostage.api.base import Contract
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import Topology
from tests.stand_in.launch import environment


class Case(Contract):
    """A job, which is traced and planned for the topology."""

    assignment: Assignment
    topology: Topology
    stages: list[int] | None = None
    """Whose first rank runs; by default all."""
    shorten: bool = True
    """Run only as many micro-batches as it takes to reach the peak, and scale the FLOPs and the bytes."""


class Rank(Contract):
    """What a rank did in its second step; the peaks are of its whole life."""

    stage: int
    peak_bytes: int
    host_bytes: int
    sent_bytes: int
    flops: int
    """Of its matrix products, convolutions and attention."""


class Rehearsal(Contract):
    plan: Plan
    ranks: list[Rank]


def rehearse(cases: Sequence[Case]) -> Iterator[Rehearsal]:
    """Cases of the same model share a trace if they follow each other."""
    with NamedTemporaryFile("w") as file:
        json.dump([case.model_dump(mode="json") for case in cases], file)
        file.flush()
        command = [sys.executable, "-m", __name__, file.name]
        with subprocess.Popen(command, env=os.environ | environment(), stdout=subprocess.PIPE) as process:
            try:
                yield from map(Rehearsal.model_validate_json, process.stdout)
            except BaseException:
                process.kill()
                raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
