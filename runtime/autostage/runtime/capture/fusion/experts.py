"""Finds a mixture's experts."""

from collections.abc import Iterator

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.fusion.match import Match
from autostage.runtime.capture.program import Program


def find_experts(program: Program, spec: JobSpec) -> Iterator[Match]:
    yield from ()
