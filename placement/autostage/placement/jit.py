"""Compiles hot loops with numba, once there is enough work to repay it.

Importing numba takes most of a second and a first compilation several, which is longer than a small job's
whole search. Both forms compute the same numbers.
"""

import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_INTERPRETED_STEPS = 250_000
_registered: set[Callable[..., Any]] = set()


def load_compiler() -> None:
    """Does ahead of time what the first compiled kernel would wait for, whether or not it is cached."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()


class Kernel:
    """A function that is interpreted until it has done enough work, and compiled from then on."""

    def __init__(
        self, function: Callable[..., Any], *helpers: Callable[..., Any], allocates: bool = True
    ) -> None:
        """`helpers` are what `function` calls. Code that makes no array compiles and runs much faster."""
        self._function, self._helpers = function, helpers
        self._options = {} if allocates else {"_nrt": False, "error_model": "numpy"}
        self._steps = 0.0
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, steps: float, *arguments: Any) -> Any:
        """`steps` is about the microseconds that this call would take in the interpreter."""
        self._steps += steps
        if self._compiled is None and self._steps > _INTERPRETED_STEPS:
            self._compiled = self._compile()
        return (self._compiled or self._function)(*arguments)

    def _compile(self) -> Callable[..., Any]:
        import numba
        from numba.extending import register_jitable

        for helper in set(self._helpers) - _registered:
            _registered.add(helper)
            register_jitable(no_cfunc_wrapper=True, **self._options)(helper)
        # The cache watches only the function's own file, and is named after the function.
        files = {helper.__code__.co_filename for helper in self._helpers}
        for file in sorted(files - {self._function.__code__.co_filename}):
            self._function.__qualname__ += f"_{zlib.crc32(Path(file).read_bytes()):x}"
        try:
            compiled = numba.njit(self._function, cache=True, no_cfunc_wrapper=True, **self._options)
        except RuntimeError:  # No folder can be written, as in a read-only container.
            return numba.njit(self._function, no_cfunc_wrapper=True, **self._options)
        with suppress(OSError):
            _adopt_read_only_cache(self._function, Path(compiled.stats.cache_path))
        return compiled


def _adopt_read_only_cache(function: Callable[..., Any], cache: Path) -> None:
    """Copies the cache beside the package into numba's own folder, if the former is read-only.

    numba ignores a cache that it cannot write, as in a container. It still checks the copy against the
    source, its own version and the processor.
    """
    source = Path(function.__code__.co_filename)
    beside = source.with_name("__pycache__")
    if os.access(beside, os.W_OK):
        return
    for index in beside.glob(f"{source.stem}.{function.__qualname__}-*.nbi"):
        if not (cache / index.name).exists():
            # Other planners share the folder, so each file appears whole, and the index last.
            for file in [*beside.glob(f"{index.stem}.*.nbc"), index]:
                Path(shutil.copyfile(file, cache / f"{os.getpid()}.partial")).replace(cache / file.name)
