"""The process that feeds one tracker. Its arguments: the tracker, the spool, the resumed step, its parent.

Each line of its stdout is a sentence for the user. It exits with 0 if the tracker has every step.
"""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn, cast

from autostage.api.resources.job import TrackerName
from autostage.runtime.trackers.folder import TrackerFolder
from autostage.runtime.trackers.interface import NoDestination, Tracker, TrackerSetup
from autostage.runtime.trackers.redaction import redacted
from autostage.runtime.trackers.spool import SpoolReader
from autostage.runtime.trackers.table import TRACKERS

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 120
_LONGEST_CAUSE = 400


def send(name: TrackerName, spool: SpoolReader, resumed_step: int, say: Callable[[str], None]) -> bool:
    """Sends all steps, and starts over after any error. Returns False if the last try failed."""
    entry, pause = TRACKERS[name], _FIRST_PAUSE_SECONDS
    setup = TrackerSetup(spool.job, resumed_step, TrackerFolder(spool.job.root, name), say)
    while True:
        is_last_try = spool.finished is not None
        try:
            tracker: Tracker = getattr(importlib.import_module(entry.module), entry.class_name)(setup)
            for steps in spool.batches():
                tracker.write(steps)
                if pause > _FIRST_PAUSE_SECONDS:
                    say(f"Logging to {name} works again.")
                    pause = _FIRST_PAUSE_SECONDS
            tracker.close(bool(spool.finished))
            return True
        except NoDestination as variable:
            say(f"Nothing is logged to {name}, since the job keeps no output; set {variable}, or an output.")
            return True
        except Exception as error:
            if pause == _FIRST_PAUSE_SECONDS:
                cause = redacted(f"{type(error).__name__}: {error}")[:_LONGEST_CAUSE]
                say(f"Logging to {name} failed ({cause}). Training goes on, and the steps are kept for it.")
        if is_last_try:
            return False
        spool.wait(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _exit_with(parent: int) -> NoReturn:
    """Ends this process when the rank is killed, since the next attempt writes to the same run."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def main(name: str, descriptor: str, resumed_step: str, parent: str) -> NoReturn:
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    messages = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)  # What the libraries print is no message of ours.

    def say(sentence: str) -> None:
        print(" ".join(sentence.split()), file=messages, flush=True)

    sent = send(cast(TrackerName, name), SpoolReader(int(descriptor)), int(resumed_step), say)
    os._exit(0 if sent else 1)  # A library's exit hooks could wait for a dead server.


if __name__ == "__main__":
    main(*sys.argv[1:])
