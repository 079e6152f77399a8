"""Where the main thread is, seen from another thread without touching its frames.

`sys._current_frames` will not do. A frame that another thread holds keeps its locals alive after its
function returns, and torch has locals that restore the dispatcher's state only when they die. A trace
that is watched that way now and then fails, or records other ops.
"""

import faulthandler
import os
import re
import tempfile
import threading
from functools import cache
from traceback import FrameSummary
from typing import IO

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def main_thread_stack() -> list[FrameSummary]:
    """Returns the main thread's frames, outermost first, and at most the innermost hundred."""
    file = _scratch_file()
    file.seek(0)
    file.truncate()
    faulthandler.dump_traceback(file)
    file.seek(0)
    stacks = {
        int(ident, 16): lines for ident, lines in _THREAD.findall(file.read().decode("ascii", "replace"))
    }
    frames = _FRAME.findall(stacks.get(threading.main_thread().ident or 0, ""))
    return [
        FrameSummary(_unescaped(path), int(line), name, lookup_line=False)
        for path, line, name in frames[::-1]
    ]


@cache
def _scratch_file() -> IO[bytes]:
    """Returns a temporary file, in memory where possible, since a pod may have no folder to write to."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stack"), "w+b", buffering=0)  # noqa: PTH123
    return tempfile.TemporaryFile(buffering=0)


def _unescaped(path: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), path)
