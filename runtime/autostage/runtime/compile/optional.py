"""Compiling that nobody asked for, and that therefore must never cost a job its run.

The warm-up pass runs eagerly, with its collectives, and only records each part's arguments. Each rank then
compiles and tries its parts alone, so a failure or a delay there cannot reach a collective. Sizes that
this code does not cover run eagerly.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from autostage.runtime import torch_private as private
from autostage.runtime.compile.compiler import MAX_VARIANTS, Compiler
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.compile.trial import RecordedCall, signature, sizes_of
from autostage.runtime.user_code.frames import summary


class OptionalCompiler(Compiler):
    """A `Compiler` whose functions run eagerly until they have passed a trial and are accepted."""

    is_optional = True

    def __init__(
        self, varying: bool, heartbeat: CompileHeartbeat, note: Callable[[str], None], device: torch.device
    ) -> None:
        super().__init__(varying, heartbeat, note)
        private.compile_reproducibly()
        self.device = device
        self._parts: dict[str, _Part] = {}
        self._has_noted = False

    def shared(
        self, key: str, name: str, function: Callable[..., Any], written: Collection[int] = ()
    ) -> Callable[..., Any]:
        if key not in self._parts:
            self._parts[key] = _Part(self, name, function, written)
        return self._parts[key]

    def try_parts(self) -> list[str | None]:
        """Compiles what the warm-up has called. Returns for each part why it must run eagerly, or None."""
        faults = []
        for part in self._parts.values():
            self._heartbeat.begin()
            faults.append(part.compile_and_try())
        self._heartbeat.end()
        return faults

    def accept(self, own: list[str | None], peers: Sequence[list[str | None]] = ()) -> None:
        """Switches to the parts without a fault here or on the `peers`, which must round alike."""
        faults = own
        for other in peers:
            if len(other) != len(own):
                other = ["the ranks of a tensor group have different parts"] * len(own)
            faults = [first or second for first, second in zip(faults, other, strict=True)]
        failed = []
        for part, fault in zip(self._parts.values(), faults, strict=True):
            if fault:
                part.compiled = None
                failed.append((part.name, fault))
            self.compiled_functions += part.compiled is not None
        if failed:
            more = f" and {len(failed) - 1} more run" if failed[1:] else " runs"
            self.note(f"{failed[0][0]}{more} eagerly: {failed[0][1]:.200}")

    def note_new_inputs(self, name: str) -> None:
        if not self._has_noted:
            self.note(f"{name} runs eagerly for inputs that it would have to be compiled again for")
        self._has_noted = True


class _Part:
    """One function for all equal layers. Equal arguments always get the same code, as recomputation needs."""

    def __init__(
        self, compiler: OptionalCompiler, name: str, function: Callable[..., Any], written: Collection[int]
    ) -> None:
        self._compiler, self.name, self._eager, self._written = compiler, name, function, written
        self._calls: dict[Hashable, RecordedCall] | None = {}
        self.compiled: Callable[..., Any] | None = None
        self._is_covered: dict[Hashable, bool] = {}
        """By the sizes of a call: whether the compiled code takes them."""

    def __call__(self, *arguments: Any) -> Any:
        if self.compiled is None or not torch.is_grad_enabled():
            self._record(arguments)
            return self._eager(*arguments)
        sizes = sizes_of(arguments)
        if (is_covered := self._is_covered.get(sizes)) is False:
            return self._eager(*arguments)
        self._compiler.match_threads()
        try:
            # Sizes that ran compiled must do so again, even if a recomputed pass needs a variant for that.
            with nullcontext() if is_covered else torch.compiler.set_stance("fail_on_recompile"):
                self._is_covered[sizes] = True
                return self.compiled(*arguments)
        except Exception as error:
            if not (private.is_compile_error(error) or "fail_on_recompile" in str(error)):
                raise
        self._is_covered[sizes] = False  # Nothing has run yet.
        self._compiler.note_new_inputs(self.name)
        return self._eager(*arguments)

    def compile_and_try(self) -> str | None:
        calls, self._calls = list((self._calls or {}).values()), None
        try:
            compiled = self._compiler.compiled(self._eager)
            for call in calls:
                if fault := call.fault(self._eager, compiled, self._written):
                    return fault
        except Exception as error:  # of the compiler, its tools, its cache or the device's memory
            return summary(error)
        self.compiled = compiled if calls else None
        return None

    def _record(self, arguments: Sequence[Any]) -> None:
        if self._calls is None or len(self._calls) == MAX_VARIANTS or not torch.is_grad_enabled():
            return
        if (key := signature(arguments)) not in self._calls:
            self._calls[key] = RecordedCall(arguments, self._compiler.device.type)
