"""Copies files from the cluster: checks what is there, downloads the rest, and moves it into place."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf
from pathlib import Path
from typing import BinaryIO

from autostage.api.documents.output_files import METRICS_FILE
from autostage.api.encoding.units import format_bytes
from autostage.api.errors import UserError
from autostage.cli.fetching.destination import STATE_FOLDER, Destination
from autostage.cli.fetching.remote import BLOCK_BYTES, FileChanged, RemoteFile, RemoteFolder
from autostage.cli.terminal.escaping import printable
from autostage.runtime.output.folder import MODEL_FOLDERS, REPORTS, RUN_FILE
from autostage.runtime.trackers.table import TRACKERS

RESULTS = (*MODEL_FOLDERS, METRICS_FILE, *REPORTS)
CHECKPOINTS = ("checkpoints", RUN_FILE)
_KEPT_CURRENT = {METRICS_FILE, RUN_FILE, *REPORTS, *TRACKERS}
"""A running job rewrites these, so a later fetch replaces the copies that an earlier one made."""
_LISTINGS = 5


@dataclass
class OutputTransfer:
    """One fetch. `progress` gets the bytes that are done, and all that are to be checked or copied."""

    remote: RemoteFolder
    destination: Destination
    say: Callable[[str], None]
    progress: Callable[[int, int], None] = lambda done, total: None
    copied_bytes: int = 0
    _done_bytes: int = 0
    _total_bytes: int = 0

    def run(self, names: Sequence[str]) -> list[RemoteFile]:
        """Fetches the files at or under those paths of the output folder, and returns them."""
        earlier: list[RemoteFile] = []
        for _ in range(_LISTINGS):
            files, others = self._listing(names)
            paths = {file.path for file in files}
            self.destination.drop_partials([file for file in earlier if file.path not in paths])
            try:
                self._fetch(earlier := files)
            except FileChanged as changed:
                self.say(f"The job has changed {printable(str(changed))}, so its folder is listed again.")
                continue
            for name in others:
                self.say(f"Left out {printable(name)}, which is a link, a device, or not named in UTF-8.")
            return files
        raise UserError(
            "the job replaces its files faster than they arrive; fetch fewer with --only, or suspend the job",
            "FetchFailed",
        )

    def _listing(self, names: Sequence[str]) -> tuple[list[RemoteFile], list[str]]:
        listed, others = self.remote.listing(names)
        files = {file.path: file for file in listed if file.path.partition("/")[0] != STATE_FOLDER}
        unnamed = [path for path in files if path.encode(errors="replace").decode() != path]
        return [file for path, file in files.items() if path not in unnamed], [*others, *unnamed]

    def _fetch(self, files: list[RemoteFile]) -> None:
        destination = self.destination
        wanted = [file for file in files if not destination.has_copy_of(file)]
        new = {file for file in wanted if self._may_write(file)}
        present = [file for file in wanted if file not in new]
        self._done_bytes, self._total_bytes = 0, sum(file.size for file in wanted)
        self._refuse_other_weights(files)
        for file in present:
            self._require_same(file)
        self._require_room(new)
        try:
            for file in present:
                destination.remember(file)
            # A folder's files get their names together, so that it is never half a model.
            for group in _in_order(new):
                for file in group:
                    self._download(file)
                for file in group:
                    self._put_in_place(file)
        finally:
            if wanted:
                destination.save()

    def _may_write(self, file: RemoteFile) -> bool:
        if not os.path.lexists(self.destination.target(file)):
            return True
        return file.path.partition("/")[0] in _KEPT_CURRENT and self.destination.wrote(file)

    def _refuse_other_weights(self, files: list[RemoteFile]) -> None:
        """Refuses a model's folder that holds another model's weights, which a loader might prefer."""
        paths = {file.path for file in files}
        for name in MODEL_FOLDERS:
            if any(path.startswith(f"{name}/") and path.endswith(".safetensors") for path in paths):
                for local in (self.destination.root / name).glob("*.safetensors"):
                    path = f"{name}/{local.name}"
                    if path not in paths and not self.remote.listing([path])[0]:
                        raise _in_the_way(local)

    def _require_same(self, file: RemoteFile) -> None:
        target = self.destination.target(file)
        if not target.is_file() or target.stat().st_size != file.size:
            raise _in_the_way(target)
        with target.open("rb") as local:
            if self._matching_bytes(file, local) < file.size:
                raise _in_the_way(target)

    def _require_room(self, files: set[RemoteFile]) -> None:
        partials = filter(Path.exists, map(self.destination.partial, files))
        needed = sum(file.size for file in files) - sum(path.stat().st_size for path in partials)
        if needed > (free := shutil.disk_usage(self.destination.root).free):
            raise UserError(
                f"the files need {format_bytes(needed)}, and {self.destination.root} has "
                f"{format_bytes(free)} free; choose another destination, or fetch fewer with --only"
            )

    def _matching_bytes(self, file: RemoteFile, local: BinaryIO) -> int:
        """Returns how much of the local file's start is the same as the remote one's, in whole blocks."""
        for offset in range(0, file.size, BLOCK_BYTES):
            data = local.read(length := min(BLOCK_BYTES, file.size - offset))
            if len(data) < length or hashlib.sha256(data).hexdigest() != self.remote.digest(file, offset):
                return offset
            self._advance(length)
        return file.size

    def _download(self, file: RemoteFile) -> None:
        partial = self.destination.partial(file)
        partial.touch()
        with partial.open("r+b") as local:
            start = local.seek(local.truncate(self._matching_bytes(file, local)))
            for offset in range(start, file.size, BLOCK_BYTES):
                written = local.write(self.remote.block(file, offset))
                self.copied_bytes += written
                self._advance(written)
            if file.path == METRICS_FILE and not self._is_unchanged(file):
                # The job may have been writing the last line.
                tail = local.seek(max(file.size - BLOCK_BYTES, 0))
                local.truncate(tail + local.read().rfind(b"\n") + 1)
            local.flush()
            os.fsync(local.fileno())

    def _is_unchanged(self, file: RemoteFile) -> bool:
        return self.remote.listing([file.path])[0] == [file]

    def _put_in_place(self, file: RemoteFile) -> None:
        target = self.destination.target(file)
        if not self._may_write(file):  # It has appeared since, or differs from another only in case.
            raise _in_the_way(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        self.destination.partial(file).replace(target)
        self.destination.remember(file)

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        self.progress(self._done_bytes, self._total_bytes)


def _in_order(files: set[RemoteFile]) -> list[list[RemoteFile]]:
    """Groups the files by unit. Small ones change soonest and go first; checkpoints last, from the newest."""

    def turn(group: list[RemoteFile]) -> float:
        return inf if _unit_of(group[0])[0] == CHECKPOINTS[0] else sum(file.size for file in group)

    newest_first = sorted(sorted(files), key=_unit_of, reverse=True)
    return sorted((list(group) for _, group in groupby(newest_first, _unit_of)), key=turn)


def _unit_of(file: RemoteFile) -> list[str]:
    """Returns the model, checkpoint or other entry of the output folder that a file belongs to."""
    parts = file.path.split("/")
    return parts[: 2 if parts[0] == CHECKPOINTS[0] else 1]


def _in_the_way(path: Path) -> UserError:
    return UserError(
        f"{printable(str(path))} is not the job's file, and is left as it is; move it away, or choose "
        "another destination",
        "OutputInUse",
    )
