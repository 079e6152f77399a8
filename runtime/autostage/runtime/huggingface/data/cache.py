"""Keeps tokenized data on disk, in blocks that any number of processes write together and then share.

Every process walks the whole input, and tokenizes the blocks that no other has taken. So the ranks of a
machine divide the work, none waits for longer than one block takes, and a kill loses at most one block.
"""

import errno
import fcntl
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from autostage.api.errors import UserError
from autostage.runtime.huggingface.data.rows import bad_data
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.output.folder import sync

_VERSION = 1
_HASHED_BYTES = 2**26
"""Smaller input is known by its content, since a ConfigMap's files get new times in every pod."""
_INDEX = "index.json"

Facts = dict[str, Any]
"""What is known of a block without reading its arrays."""
Block = tuple[dict[str, np.ndarray], Facts]
_Input = TypeVar("_Input")


class TokenCache:
    """The folder for one input, tokenizer and set of settings."""

    def __init__(self, files: list[Path], pretrained: PretrainedFolder, settings: Any) -> None:
        code = sorted(Path(__file__).parent.glob("*.py"))
        fingerprints = list(map(_fingerprint, (files, pretrained.tokenizer_files, code)))
        key = json.dumps([settings, fingerprints, version("transformers"), version("tokenizers")])
        self.folder = _folder(f"tokens-v{_VERSION}-{hashlib.sha256(key.encode()).hexdigest()[:32]}")

    def fill(self, inputs: Callable[[], Iterable[_Input]], encode: Callable[[_Input], Block]) -> list[Facts]:
        """Makes a block of each input, unless that was done before. Returns each block's facts."""
        try:
            if (known := self._index()) is not None:
                return known
            facts: list[Any] = [None]
            while None in facts:  # The process that took a block may have been killed.
                count = 0
                for each in inputs():
                    self._make(count, partial(encode, each))
                    count += 1
                facts = list(map(self._wait_for, range(count)))
            self._write(self.folder / _INDEX, json.dumps(facts).encode())
            return facts
        except OSError as error:
            raise UserError(
                f"the tokenized data cannot be kept in {self.folder}: {error.strerror}; set HF_HOME or "
                "HF_DATASETS_CACHE to a folder with room for it",
                "InvalidData",
            ) from None

    def open(self, number: int) -> Any:
        """Maps a block into memory. Keep it only for one read, so that its pages do not add up."""
        return safe_open(self._path(number), "numpy")

    def _index(self) -> list[Facts] | None:
        try:
            facts = json.loads((self.folder / _INDEX).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return facts if all(self._facts(number) == own for number, own in enumerate(facts)) else None

    def _wait_for(self, number: int) -> Facts | None:
        with self._locked(number, wait=True):
            return self._facts(number)

    def _make(self, number: int, encode: Callable[[], Block]) -> None:
        with self._locked(number, wait=False) as is_ours:
            if is_ours and self._facts(number) is None:
                arrays, facts = encode()
                digest = hashlib.sha256()
                for array in arrays.values():
                    digest.update(array.data)
                metadata = {"facts": json.dumps(facts | {"digest": digest.hexdigest()[:32]})}
                self._write(self._path(number), safetensors.numpy.save(arrays, metadata))

    def _facts(self, number: int) -> Facts | None:
        """Returns None for a block that is missing or cut short."""
        try:
            with self.open(number) as block:
                return json.loads(block.metadata()["facts"])
        except (FileNotFoundError, SafetensorError):
            return None

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:06d}.safetensors"

    @contextmanager
    def _locked(self, number: int, wait: bool) -> Iterator[bool]:
        """Yields whether this process may write the block. The lock ends with the process that holds it."""
        with self._path(number).with_suffix(".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_ours = True
            except OSError as error:  # On a volume without locks, two processes write the same bytes.
                is_ours = error.errno not in (errno.EAGAIN, errno.EACCES)
            yield is_ours

    def _write(self, path: Path, content: bytes) -> None:
        unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            unfinished.write_bytes(content)
            sync(unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _fingerprint(files: list[Path]) -> list[Any]:
    try:
        stats = [file.stat() for file in files]
        if sum(stat.st_size for stat in stats) <= _HASHED_BYTES:
            return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        return [(str(f.resolve()), s.st_size, s.st_mtime_ns) for f, s in zip(files, stats, strict=True)]
    except OSError as error:
        raise bad_data(error.filename, f"it cannot be read ({error.strerror})") from None


def _folder(name: str) -> Path:
    """Returns a folder in the cache of `datasets`, or a temporary one if that is read-only and lacks it."""
    from huggingface_hub.constants import HF_HOME

    root = Path(os.environ.get("HF_DATASETS_CACHE") or Path(os.environ.get("HF_HOME") or HF_HOME, "datasets"))
    folder = root.expanduser().absolute() / "autostage" / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) or (folder / _INDEX).is_file():
            return folder
    except OSError:
        pass
    folder = Path(tempfile.gettempdir(), f"autostage-{os.getuid()}-{name}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
