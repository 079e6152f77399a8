"""TensorBoard's event files: one for each attempt, with one event for each step."""

import os
import secrets
import struct
import time
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from autostage.runtime.trackers.interface import NoDestination, StepValues, Tracker, TrackerSetup

_VARIABLE = "TENSORBOARD_LOGGING_DIR"
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
"""A record is its length, a checksum, the event, and another checksum."""


class TensorBoardTracker(Tracker):
    """Cuts the earlier attempts' files back to the checkpoint, as metrics.jsonl is, and starts another."""

    def __init__(self, setup: TrackerSetup) -> None:
        job, record = setup.job, setup.folder.record
        # Readers take files in the order of their names, so the time in them is the run's and not a node's.
        run_id = record.run_id if record else f"{int(time.time())}.{secrets.token_hex(4)}"
        shared = os.environ.get(_VARIABLE)
        folder = Path(shared).expanduser() / f"{job.name}-{run_id}" if shared else setup.folder.path
        if folder is None:
            raise NoDestination(_VARIABLE)
        setup.folder.remember(run_id, job.digest)
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"events.out.tfevents.{run_id}.autostage"
        earlier = sorted(folder.glob(f"{stem}.{'[0-9]' * 6}"))
        # The checkpoint's step is written again, since it may have gained an evaluation.
        self._held_step = max((_cut(path, setup.resumed_step) for path in earlier), default=0)
        number = int(earlier[-1].suffix[1:]) + 1 if earlier else 1
        self._writer = RecordWriter((folder / f"{stem}.{number:06d}").open("xb"))
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A server that has read the steps that were cut drops them at a START, though not at its first.
        for _ in range(2 if earlier else 0):
            start = SessionLog(status=SessionLog.START)
            self._add(Event(wall_time=time.time(), step=self._held_step + 1, session_log=start))
        setup.say(f"TensorBoard's files are in {folder}.")

    def write(self, steps: Sequence[StepValues]) -> None:
        for step, wall_time, values in steps:
            if step > self._held_step:
                scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
                self._add(Event(wall_time=wall_time, step=step, summary=Summary(value=scalars)))
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()

    def _add(self, event: Event) -> None:
        self._writer.write(event.SerializeToString())


def _cut(path: Path, step: int) -> int:
    """Cuts an event file before that step, or where a kill left it damaged. Returns its last step."""
    last_step, end, size = 0, 0, path.stat().st_size
    with path.open("r+b") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, _ = _HEADER.unpack(header)
            if not 0 < length <= size - file.tell() - _FOOTER_BYTES:
                break
            try:
                event = Event.FromString(file.read(length))
            except DecodeError:
                break
            if event.step >= max(step, 1):
                break
            last_step = event.step if event.HasField("summary") else last_step
            end = file.seek(_FOOTER_BYTES, os.SEEK_CUR)
        if end < size:
            file.truncate(end)
    return last_step
