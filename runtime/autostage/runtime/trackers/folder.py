"""A tracker's folder in the output folder, with the record by which a later attempt finds the same run."""

from contextlib import suppress
from pathlib import Path

from autostage.api.base import Versioned
from autostage.runtime.output.folder import write_atomically
from autostage.runtime.trackers.table import TRACKERS

_RECORD = "autostage-run.json"


class TrackerRecord(Versioned):
    """The contents of `autostage-run.json`."""

    run_id: str
    """The tracker's own name for the run."""
    job_digest: str
    """Of the job that last wrote to the run."""
    location: str = ""
    """Where the run's files are, for a tracker that chooses the place itself."""


class TrackerFolder:
    """One tracker's folder. If the job keeps no output, `path` is None and the record is only in memory."""

    def __init__(self, root: Path | None, name: str) -> None:
        self.path = root / name if root else None
        self.record: TrackerRecord | None = None
        if self.path:
            with suppress(OSError, ValueError):
                self.record = TrackerRecord.from_json((self.path / _RECORD).read_bytes())

    def remember(self, run_id: str, job_digest: str, location: str = "") -> None:
        self.record = TrackerRecord(run_id=run_id, job_digest=job_digest, location=location)
        if self.path:
            self.path.mkdir(exist_ok=True)
            write_atomically(self.path / _RECORD, self.record.model_dump_json())


def tracker_folders(root: Path) -> list[Path]:
    """Returns the trackers' folders that belong to the run in `root`, and move aside with it."""
    return [root / name for name in TRACKERS if (root / name / _RECORD).exists()]
