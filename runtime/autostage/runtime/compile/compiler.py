"""`torch.compile`, with eager execution for whatever it fails on."""

import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from autostage.runtime import torch_private as private
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.user_code.frames import summary

BACKEND = "inductor"
MAX_VARIANTS = 6
"""Compilations of one function. More mean that it depends on something that keeps changing."""


class Compiler:
    """Configures `torch.compile` and counts its compilations.

    There is one in a process, as torch's settings are global.
    """

    is_optional = False

    def __init__(self, varying: bool, heartbeat: CompileHeartbeat, note: Callable[[str], None]) -> None:
        """With `varying`, the code takes any sizes from the start."""
        self.varying, self.note = varying, note
        self.compilations = self.compiled_functions = 0
        self._heartbeat, self._threads = heartbeat, torch.get_num_threads()
        self._shared: dict[str, CompiledFunction] = {}
        private.configure_compiler(self._began, heartbeat.end)
        # The lock of inductor's progress bars would be a semaphore, which a rank's quick exit leaks.
        getattr(torch.hub.tqdm, "set_lock", lambda _: None)(threading.RLock())

    def shared(
        self, key: str, name: str, function: Callable[..., Any], written: Collection[int] = ()
    ) -> Callable[..., Any]:
        """Returns one compiled function for each key, so that repeated layers are compiled once.

        `written` are the positions of the arguments that it changes.
        """
        if key not in self._shared:
            self._shared[key] = CompiledFunction(self, name, function)
        return self._shared[key]

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles it as one graph, so that nothing has run yet when a compilation fails."""
        return torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=self.varying)

    def match_threads(self) -> None:
        """Compiled code is for one count of threads, and a GPU's backward pass runs where it may differ."""
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def _began(self) -> None:
        self.compilations += 1
        self._heartbeat.begin()


class CompiledFunction:
    """A function that runs compiled where it can, and eagerly after a failure or too many recompilations.

    Equal arguments always get the same code, or a recomputed pass would save other tensors.
    """

    def __init__(self, compiler: Compiler, name: str, function: Callable[..., Any]) -> None:
        self._compiler, self._name, self._eager = compiler, name, function
        self._compiled = compiler.compiled(function)
        self._variants, self._has_run, self._stopped_compiling = 0, False, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stopped_compiling and not self._has_run:
            return self._eager(*args, **kwargs)
        self._compiler.match_threads()
        if self._stopped_compiling:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled(*args, **kwargs)
        compiler, before = self._compiler, self._compiler.compilations
        try:
            result = self._compiled(*args, **kwargs)
        except Exception as error:
            if not private.is_compile_error(error):
                raise
            self._stop_compiling(summary(error))
        else:
            compiler.compiled_functions += not self._has_run
            self._has_run = True
            self._variants += compiler.compilations > before
            if self._variants == MAX_VARIANTS:
                self._stop_compiling("it would be compiled again and again")
            return result
        return self(*args, **kwargs)

    def _stop_compiling(self, cause: str) -> None:
        self._stopped_compiling = True
        extent = " for new inputs" if self._has_run else ""
        self._compiler.note(f"{self._name} runs eagerly{extent}: {cause:.200}")
