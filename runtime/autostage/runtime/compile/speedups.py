"""Gives a rank's engine what its plan asks for: compiled code, streams or both."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autostage.api.encoding.units import format_seconds
from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.compile.cache import CodeCache
from autostage.runtime.compile.compiler import Compiler
from autostage.runtime.compile.graphs import compile_subgraphs, compiled_graph
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.compile.optional import OptionalCompiler
from autostage.runtime.compile.streams.replay import CudaGraphReplay, can_replay
from autostage.runtime.compile.subgraphs import FragmentGraph
from autostage.runtime.compile.toolchain import describe_target, missing_tool
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.output.folder import OutputFolder
from autostage.runtime.user_code.frames import summary

_LONGEST_WAIT = timedelta(days=1)
"""How long a rank waits for another's compilation. That rank's own watchdog ends the gang if it hangs."""
_MAX_NOTES = 8


class Speedups:
    """Applies `torch.compile`, CUDA streams and CUDA graphs to a rank's fragments, as the plan says."""

    def __init__(
        self,
        parallel: ParallelContext,
        settings: TrainingSettings,
        varying: bool,
        tick: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """This is a collective call of all ranks. `varying` says that the batches differ in length."""
        self._parallel, self._plan, self._varying, self._say = parallel, parallel.plan, varying, say
        self._precision = settings.precision
        self._notes: list[str] | None = []
        self._cache: CodeCache | None = None
        self._restored, self._began = False, 0.0
        self._heartbeat = CompileHeartbeat(tick)
        self._long_wait_group = parallel.new_host_group(_LONGEST_WAIT)
        self.compiler: Compiler | None = None
        missing = missing_tool(parallel.device.type == "cpu") if self._plan.compiled else None
        if missing and settings.compile:
            raise UserError(
                f"training.compile is true, but torch.compile needs {missing}, which is not installed; "
                "add it to the image, or set training.compile to false",
                "CannotCompile",
            )
        obstacle = missing and f"needs {missing}"
        if self._plan.compiled and not missing:
            try:
                self.compiler = self._new_compiler(is_asked=bool(settings.compile))
            except Exception as error:  # Importing it makes its cache folder.
                if settings.compile:
                    raise
                obstacle = f"cannot start ({summary(error):.200})"
        # Replicas must run the same warm-up, so one rank that cannot compile decides for all.
        if obstacle := next(filter(None, self._gathered(obstacle)), None):
            say(f"Training runs eagerly, since torch.compile {obstacle}.")
            self.compiler = None

    @property
    def is_optional(self) -> bool:
        """Whether a part may stay eager, so that the engine must do all that it does for an eager plan."""
        return self.compiler is not None and self.compiler.is_optional

    def __call__(self, fragment: FragmentGraph) -> Callable[..., Any]:
        """Returns the faster function for one fragment. This makes the object a `Speedup`."""
        plan = self._plan
        if not plan.streams:
            assert self.compiler
            return compiled_graph(self.compiler, fragment)
        from autostage.runtime.compile.streams.runner import (  # scipy is slow to import.
            MultiStreamSequence,
            tasks_of,
        )

        function = MultiStreamSequence(fragment, tasks_of(fragment, plan.micro_batch_size))
        if self.compiler:
            compile_subgraphs(self.compiler, fragment, list(function.subgraphs))
        steady = not (self._varying or plan.sharded)  # FSDP moves the weights.
        return CudaGraphReplay(fragment, function, self.note) if steady and can_replay(fragment) else function

    def note(self, text: str) -> None:
        if self._notes is None:
            self._say(f"Stage {self._parallel.stage}: {text}.")
        else:
            self._notes.append(text)

    def warm_up(self, folder: OutputFolder | None, rehearse: Callable[[], None]) -> None:
        """Compiles by calling `rehearse`, and waits for all ranks, so that no transfer times out on one."""
        self._began = time.perf_counter()
        if folder and self.compiler:
            with suppress(OSError):  # Without a folder to work in, compiling fails and says so.
                self._cache = CodeCache(folder, self._parallel.stage, self._cache_key(), self.note)
                self._restored = self._cache.restore()
        rehearse()
        optional = self.compiler if isinstance(self.compiler, OptionalCompiler) else None
        faults = optional.try_parts() if optional else []
        self._heartbeat.begin(_LONGEST_WAIT.total_seconds())
        of_all = self._gathered(faults)
        self._heartbeat.end()
        if optional:  # A tensor group computes some values on each rank, and takes them to be equal.
            optional.accept(faults, [of_all[rank] for rank in self._parallel.ranks_along("tensor")])

    def after_first_step(self) -> None:
        """Stores the cache and reports what was compiled. Some code is compiled only in the first step."""
        parallel, cache, seconds = self._parallel, self._cache, time.perf_counter() - self._began
        archives = self._gathered(cache and cache.archive.name)
        if cache and archives.index(cache.archive.name) == parallel.rank:
            cache.store()
        functions = self.compiler.compiled_functions if self.compiler else 0
        reports = self._gathered((parallel.stage, functions, self._restored, self._notes))
        self._notes = None
        notes = {f"Stage {stage}: {text}.": None for stage, _, _, texts in reports for text in texts}
        for note in list(notes)[:_MAX_NOTES]:
            self._say(note)
        if len(notes) > _MAX_NOTES:
            self._say(f"{len(notes) - _MAX_NOTES} more such notes are left out.")
        if not self.compiler:
            return
        if count := sum({stage: functions for stage, functions, _, _ in reports}.values()):
            source = " from the cache" if all(restored for _, _, restored, _ in reports) else ""
            parts = f"{count} part{'s' * (count > 1)}"
            self._say(f"Compiled {parts}{source}; with the first step it took {format_seconds(seconds)}.")
        elif not (self.is_optional and notes):
            self._say("Nothing was compiled.")

    def close(self) -> None:
        self._heartbeat.close()
        if self._cache:
            self._cache.close()

    def _new_compiler(self, is_asked: bool) -> Compiler:
        device = self._parallel.device
        if is_asked or device.type == "cpu":  # The planner compiles only plain pipelines of CPUs unasked.
            return Compiler(self._varying, self._heartbeat, self.note)
        return OptionalCompiler(self._varying, self._heartbeat, self.note, device)

    def _gathered(self, own: Any) -> list[Any]:
        gathered = [None] * self._plan.devices
        dist.all_gather_object(gathered, own, self._long_wait_group)
        return gathered

    def _cache_key(self) -> object:
        plan, parallel = self._plan, self._parallel
        return (
            describe_target(parallel.device),
            torch.get_num_threads(),
            (plan.fingerprint, self._precision, plan.tensor, plan.sharded, plan.streams, plan.op_order),
            (plan.context, plan.sequence, plan.expert, self.is_optional),
            plan.pass_sizes[parallel.replica * plan.microbatches],
            [(chunk.start, chunk.stop) for chunk in plan.chunks if chunk.stage == parallel.stage],
        )
