"""Keeps compiled code in the output folder, as one archive for each stage and kind of machine.

torch works in a folder of the rank's own. On the volume its cache would need file locks between nodes, and
a truncated library in it would crash every later attempt. An archive appears whole, and has checksums.
"""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autostage.api.errors import UserError
from autostage.runtime.output.folder import OutputFolder, sync

_MAX_ARCHIVES = 8
"""How many are kept for each stage. A job that is resized comes back to earlier plans."""


class CodeCache:
    """A rank's Inductor cache folder, restored from an archive in the output folder and stored to it."""

    def __init__(self, folder: OutputFolder, stage: int, key: object, note: Callable[[str], None]) -> None:
        """`key` only chooses the archive. torch checks each entry against the graph that it is asked for."""
        self._folder, self._note, self._prefix = folder, note, f"stage-{stage}-"
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        self.archive = folder.compiled / f"{self._prefix}{digest}.zip"
        self._work = Path(tempfile.mkdtemp(prefix="autostage-compiled-"))
        self._stored: set[Path] = set()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._work)

    def restore(self) -> bool:
        """Unpacks the archive, and returns whether there was an intact one."""
        try:
            with zipfile.ZipFile(self.archive) as archive:
                archive.extractall(self._work)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except Exception:  # zipfile has a different error for each kind of damage.
            self._note(f"{self.archive} is damaged, so its code is compiled again")
            shutil.rmtree(self._work)
            self._work.mkdir(mode=0o700)
            return False
        self._stored = self._files()
        return True

    def store(self) -> None:
        """Writes the archive if new code was compiled.

        Call it on one of the ranks that share the archive, after the output folder is claimed.
        """
        folder, files = self._folder, self._files()
        if files <= self._stored:
            return
        partial = folder.partial(folder.compiled, self.archive.name)
        try:
            folder.check_owner()
            folder.compiled.mkdir(exist_ok=True)
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for path in sorted(files):
                    archive.write(path, path.relative_to(self._work))
            sync(partial)
            partial.replace(self.archive)
            self._stored = files
            self._prune()
        except (OSError, UserError) as error:  # No run should fail for want of a cache.
            self._note(f"the compiled code was not saved: {error}")
            with suppress(OSError):
                partial.unlink()

    def close(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)

    def _files(self) -> set[Path]:
        return {path for path in self._work.rglob("*") if path.is_file() and path.suffix != ".lock"}

    def _prune(self) -> None:
        folder = self._folder
        being_written = set(folder.compiled.glob(folder.partial(folder.compiled, "*").name))
        abandoned = set(folder.compiled.glob(f".{self._prefix}*.partial")) - being_written
        with suppress(FileNotFoundError):  # Ranks on another kind of machine prune too.
            archives = sorted(folder.compiled.glob(f"{self._prefix}*.zip"), key=lambda p: p.stat().st_mtime)
            for path in (*abandoned, *archives[:-_MAX_ARCHIVES]):
                path.unlink()
