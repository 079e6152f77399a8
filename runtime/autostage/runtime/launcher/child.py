"""A child's side of its pipe to the launcher."""

import errno
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import torch

from autostage.api.documents.reports import OUT_OF_MEMORY, PEER_LOST
from autostage.api.errors import UserError
from autostage.runtime.launcher.launcher import TaskFinished
from autostage.runtime.user_code.frames import as_user_error, is_user_file, summary, user_line
from autostage.runtime.user_code.library_errors import LESS_MEMORY, diagnose


class LauncherPipe:
    """Sends a child's messages to the launcher, and receives its request to stop."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self.stop_requested = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, event: object) -> None:
        with self._lock, suppress(OSError):
            self._pipe.send(event)

    def exit(self, result: TaskFinished | UserError) -> NoReturn:
        """Sends the result and exits at once. The interpreter's shutdown could hang on a dead peer."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        _kill_children()
        self.send(result)
        os._exit(0 if isinstance(result, TaskFinished) else 1)

    def _request_stop(self, *_: Any) -> None:
        self.stop_requested = True

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while self._pipe.recv():
                self._request_stop()
        _kill_children()
        os._exit(1)  # The launcher was killed, and nothing may go on writing without it.


def _kill_children() -> None:
    """Kills all descendants, since loader workers ignore SIGTERM."""
    signal_safe = threading.current_thread() is threading.main_thread()
    if signal_safe:  # torch would raise about each worker's death
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def explain(error: BaseException) -> UserError:
    """Turns an exception into the `UserError` to report. It follows causes, since pipelining wraps errors."""
    chain = _chain(error, lambda link: link.__cause__)
    cause = chain[-1]
    # Cleaning up after a GPU's error often raises another. A broken link may have been handled, though.
    for link in reversed(_chain(error, lambda link: link.__cause__ or link.__context__)):
        found = diagnose(link, user_line(traceback.extract_tb(link.__traceback__)))
        if found and (found.reason != PEER_LOST or link in chain):
            return found
    if isinstance(cause, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(cause):
        return UserError(
            f"out of memory: {summary(cause)}; {LESS_MEMORY}, or give the trainer more memory",
            OUT_OF_MEMORY,
        )
    if known := next((link for link in chain if isinstance(link, UserError)), None):
        return known
    if any(is_user_file(frame.filename) for frame in traceback.extract_tb(cause.__traceback__)):
        return as_user_error(cause, "training")
    if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS):
        return UserError(
            f"{cause.filename} cannot be written by UID {os.getuid()}: {cause.strerror}; make the folder "
            "writable for it, or set runAsUser in the template's securityContext",
            "OutputNotWritable",
        )
    if isinstance(cause, OSError) or type(cause).__name__ == "SafetensorError":
        return UserError(f"the output cannot be written: {summary(cause)}", "OutputFailed")
    return UserError(summary(cause), "RuntimeFailed", details="".join(traceback.format_exception(error)))


def _chain(
    error: BaseException, earlier: Callable[[BaseException], BaseException | None]
) -> list[BaseException]:
    chain = [error]
    while (link := earlier(chain[-1])) is not None and link not in chain:
        chain.append(link)
    return chain


def run_child(pipe: Connection, function: str, arguments: tuple[Any, ...]) -> None:
    # Results go to the launcher's stdout; whatever the user's code prints must not mix with them.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    launcher = LauncherPipe(pipe)
    module, _, name = function.partition(":")
    try:
        launcher.exit(TaskFinished(getattr(importlib.import_module(module), name)(launcher, *arguments)))
    except BaseException as error:
        launcher.exit(explain(error))
