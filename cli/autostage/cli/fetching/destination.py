"""The local folder that a fetch writes to: where a file may go, and which files earlier fetches wrote."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autostage.api.base import Contract, Versioned
from autostage.api.errors import UserError
from autostage.cli.fetching.remote import RemoteFile
from autostage.cli.terminal.escaping import printable
from autostage.runtime.output.folder import write_atomically

STATE_FOLDER = ".autostage-fetch"
_LEDGER = "fetched.json"


class FetchedFile(Contract):
    """A file that a fetch wrote or verified. Each stamp is a size and a time of change in nanoseconds."""

    run: str
    local_stamp: tuple[int, int]
    remote_stamp: tuple[int, int]


class FetchLedger(Versioned):
    """The contents of `.autostage-fetch/fetched.json`."""

    files: dict[str, FetchedFile] = {}


class Destination:
    """A locked local folder. Files arrive in its `.autostage-fetch/`, and get their names when complete."""

    def __init__(self, root: Path, run: str) -> None:
        self.root, self._run, self._state = root, run, root / STATE_FOLDER
        self._ledger = FetchLedger()
        with suppress(FileNotFoundError, ValueError):
            self._ledger = FetchLedger.from_json((self._state / _LEDGER).read_bytes())

    def target(self, file: RemoteFile) -> Path:
        """Returns the file's local path. The cluster chose its name, so it is checked."""
        parts = file.path.split("/")
        if {"", ".", ".."} & set(parts) or parts[0].lower() == STATE_FOLDER or "\0" in file.path:
            raise UserError(f"the cluster lists a file as {file.path!r}, which is outside the output folder")
        path = self.root.joinpath(*parts)
        for folder in path.parents[: len(parts) - 1]:
            leads_out = not folder.resolve().is_relative_to(self.root.resolve())
            if leads_out or (os.path.lexists(folder) and not folder.is_dir()):
                raise UserError(
                    f"{printable(str(folder))} is a file, or a link that leads out of {self.root}; move it "
                    "away, or choose another destination"
                )
        return path

    def partial(self, file: RemoteFile) -> Path:
        return self._state / f"{hashlib.sha256(file.path.encode()).hexdigest()[:32]}.partial"

    def has_copy_of(self, file: RemoteFile) -> bool:
        """Whether an earlier fetch wrote this file, and neither side has changed since."""
        return self.wrote(file) and self._ledger.files[file.path].remote_stamp == (file.size, file.mtime_ns)

    def wrote(self, file: RemoteFile) -> bool:
        """Whether the local file is as a fetch of the same job left it."""
        known = self._ledger.files.get(file.path)
        return known is not None and (known.run, known.local_stamp) == (self._run, self._stamp(file))

    def remember(self, file: RemoteFile) -> None:
        if stamp := self._stamp(file):
            remote = file.size, file.mtime_ns
            self._ledger.files[file.path] = FetchedFile(run=self._run, local_stamp=stamp, remote_stamp=remote)

    def save(self) -> None:
        write_atomically(self._state / _LEDGER, self._ledger.model_dump_json())

    def drop_partials(self, files: list[RemoteFile]) -> None:
        for file in files:
            self.partial(file).unlink(missing_ok=True)

    def _stamp(self, file: RemoteFile) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            found = self.target(file).lstat()
            return found.st_size, found.st_mtime_ns
        return None


@contextmanager
def open_destination(root: Path, run: str) -> Iterator[Destination]:
    """Makes the folder, keeps other fetches and runs out of it, and explains the local disk's errors."""
    is_new, descriptor = not os.path.lexists(root), None
    try:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (root / STATE_FOLDER).mkdir(exist_ok=True)
        try:
            yield Destination(root, run)
        finally:
            for empty in (root / STATE_FOLDER, root)[: 1 + is_new]:
                with suppress(OSError):
                    empty.rmdir()
    except BlockingIOError:
        raise UserError(f"another fetch or run is writing to {root}; wait for it") from None
    except OSError as error:
        raise UserError(
            f"{printable(str(error.filename or root))} cannot be written: {error.strerror}; put that right "
            "and run the command again, or choose another destination"
        ) from None
    finally:
        if descriptor is not None:
            os.close(descriptor)
