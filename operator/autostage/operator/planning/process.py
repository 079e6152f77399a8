"""Runs the planner in a process of its own, under a time limit."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from autostage.api.base import Contract
from autostage.api.documents.plan import Plan
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.topology import Topology
from autostage.api.resources.corrections import Corrections, Pace
from autostage.api.resources.job import JobSpec

MORE_MEMORY = "if its graph is huge, raise the chart's operator.plannerMemoryMib and memory limit"

_MAX_ANSWER_BYTES = 256 * 2**20
_SEARCH_SHARE = 0.25
"""Of the time limit. The rest is for what cannot stop early: starting, unpacking and numba's compiling."""
_HURRIED_SECONDS = 1.0


class MeasuredStages(Contract):
    """The stage times that a running attempt has reported, and the plan that they belong to."""

    assignment: str
    """The attempt's assignment as stored in its ConfigMap. A tenant can replace it, so it is untrusted."""
    stage_seconds: list[float]


class PlanRequest(Contract):
    """What a planner process is asked to plan."""

    packed_graph: str = ""
    """`PlannerPool` fills it in."""
    topology: Topology
    spec: JobSpec
    search_seconds: float = 30
    """After this long the search gives its best plan so far. `PlannerProcess` sets it."""
    hurried: bool = False
    """An estimate will do, so the search gets only a second."""
    corrections: Corrections = Corrections()
    measured: MeasuredStages | None = None
    """If given, these times replace the paces of the corrections."""
    build_only: bool = False
    """No plan is wanted, only the graph's `build`, which decides the nodes to plan on."""


class PlanResponse(Contract):
    """A plan, or why there is none."""

    plan: Plan | None = None
    reason: str = ""
    message: str = ""
    final: bool = False
    memory_share: float | None = None
    build: CudaBuild | None = None
    checkpoint_bytes: float = 0
    paces: list[Pace] = []
    present_step_seconds: float = 0
    """For a request with measured stages: the running plan's predicted step time under `paces`."""


class PlannerProcess:
    """One worker process, with one request at a time. A process pool cannot stop a single task."""

    def __init__(self, timeout_seconds: float, memory_mib: int = 0) -> None:
        self._timeout_seconds, self._memory_mib = timeout_seconds, memory_mib
        self._process: Process | None = None

    async def start(self) -> Process:
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "autostage.operator.planning.worker", str(self._memory_mib)),
                # Each thread of the BLAS library would take its buffers out of the memory limit.
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                stdin=PIPE,
                stdout=PIPE,
                limit=_MAX_ANSWER_BYTES,
                start_new_session=True,  # or a Ctrl-C for the operator would fail the job being planned
            )
        return self._process

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def ask(self, request: PlanRequest) -> PlanResponse:
        seconds = self._timeout_seconds * _SEARCH_SHARE
        seconds = min(seconds, _HURRIED_SECONDS) if request.hurried else seconds
        request = request.model_copy(update={"search_seconds": seconds})
        # Twice, because the process may have died before this request and through no fault of it.
        for _ in range(2):
            process = await self.start()
            assert process.stdin and process.stdout
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    process.stdin.write(request.model_dump_json().encode() + b"\n")
                    await process.stdin.drain()
                    return PlanResponse.model_validate_json(await process.stdout.readline())
            except TimeoutError:
                await self.stop()
                message = (
                    f"no plan was found in {self._timeout_seconds:g} s; pin more of spec.parallelism, "
                    "or raise the chart's operator.planningTimeoutSeconds"
                )
                return PlanResponse(reason="PlanningTimeout", message=message, final=True)
            except (ConnectionError, ValueError):
                await self.stop()
        message = f"the planner's process died twice on this job; {MORE_MEMORY}"
        return PlanResponse(reason="PlannerFailed", message=message, final=True)
