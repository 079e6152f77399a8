"""Passes on what a rank's native libraries print, and finds the cause of its failure there.

NCCL's asynchronous errors never reach Python: a thread of torch's prints one and aborts the process.
"""

import os
import re
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from autostage.api.documents.reports import NCCL_ERROR, PEER_LOST
from autostage.api.errors import UserError
from autostage.runtime.user_code.library_errors import diagnose_text

_KEPT_BYTES = 2**16
_NCCL_WARNINGS = 3


def redirect_native_output(pipe: Connection) -> None:
    """Sends the child's file descriptor 2 to the launcher. `sys.stderr` still goes to the terminal."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(pipe.fileno(), 2)
    pipe.close()


class NativeOutput:
    """The launcher's end of one child's native output, of which it keeps the last part."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self._tail = pipe, b""
        os.set_blocking(pipe.fileno(), False)

    def relay(self) -> None:
        """Copies pending output to stderr. It reads once, so a noisy rank cannot hold the launcher up."""
        with suppress(OSError):
            data = os.read(self.pipe.fileno(), 2**20)
            self._tail = (self._tail + data)[-_KEPT_BYTES:]
            while data:
                data = data[os.write(2, data) :]

    def close(self) -> None:
        self.relay()
        self.pipe.close()

    def explain(self, failure: UserError) -> UserError:
        """Returns a more precise error if the output shows one, and otherwise `failure`."""
        text = self._tail.decode(errors="replace")
        if failure.reason == "ProcessDied" and "terminate called" in text:
            thrown = text.rpartition("terminate called")[2].partition("what():")[2].strip()
            unknown = f"{failure.message}: {thrown.splitlines()[0][:400]}" if thrown else failure.message
            failure = diagnose_text(thrown) or UserError(unknown, failure.reason)
        # A send's error has only NCCL's code, and the last warning may be an after-effect.
        if failure.reason == NCCL_ERROR and (warnings := re.findall(r"NCCL WARN (.*)", text)):
            found = diagnose_text("\n".join([failure.details, *warnings[-_NCCL_WARNINGS:]]))
            return found if found and found.reason != PEER_LOST else failure
        return failure
