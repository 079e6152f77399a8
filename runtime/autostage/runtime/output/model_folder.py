"""Puts a new model in the place of the old one, and keeps the files there that are not ours."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from autostage.runtime.output.folder import MODEL, MODEL_FOLDERS, OutputFolder, partials, remove_folder, sync

_OF_VERSION_1 = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_LOADED_NAME = re.compile(rf"{_OF_VERSION_1.pattern}|adapter_model\.safetensors|adapter_config\.json")
_END_BYTES = 2**12
_WHOLE_BYTES = 2**20


def replace_model(
    folder: OutputFolder, partial: Path, advance: Callable[[], None], name: str = MODEL
) -> None:
    """Makes `partial` the new model of that name, by renames, so that it is never a mixture of two."""
    for path in _files(partial):
        sync(path)
        advance()
    folder.check_owner()
    record, new = folder.record(), [_signature(partial, path) for path in _files(partial)]
    assert record
    model, old = folder.root / name, record.files_of(name)
    if old is None:  # Version 1 kept no list. Its files are the weights, and those that this job writes too.
        old = [
            _signature(model, path)
            for path in _files(model)
            if _OF_VERSION_1.fullmatch(file := str(path.relative_to(model))) or (partial / file).exists()
        ]
    folder.write_record(record.with_files(name, [*old, *new]))
    if model.exists():
        model.rename(_replaced(model))
    partial.rename(model)
    _finish_replacing(folder, name, advance)
    folder.write_record(record.with_files(name, new))


def finish_replacing(folder: OutputFolder, advance: Callable[[], None]) -> None:
    """Completes whatever `replace_model` a killed attempt left unfinished."""
    for name in MODEL_FOLDERS:
        _finish_replacing(folder, name, advance)


def _finish_replacing(folder: OutputFolder, name: str, advance: Callable[[], None]) -> None:
    """Moves the user's files over from the old model, and removes it."""
    model, record = folder.root / name, folder.record()
    replaced = _replaced(model)
    if replaced.exists() and not model.exists():
        replaced.rename(model)
    elif replaced.exists():
        ours = set(record.files_of(name) or () if record else ())
        for path in _files(replaced):
            if _signature(replaced, path) not in ours:
                _carry_over(path, model, path.relative_to(replaced))
        remove_folder(replaced, advance)
    for path in partials(folder.root, rf"{name}(\.old)?"):
        remove_folder(path, advance)


def _replaced(model: Path) -> Path:
    return model.with_name(f".{model.name}.replaced")


def _carry_over(path: Path, model: Path, name: Path) -> None:
    """Moves a user's file into the new model.

    It gets the suffix `.kept-N` if its name is taken, or if a loader would take it for a part of the model.
    """
    target = model / name
    target.parent.mkdir(parents=True, exist_ok=True)
    hides_base = name == Path("config.json") and (model / "adapter_config.json").exists()
    own = [] if hides_base or _LOADED_NAME.fullmatch(str(name)) else [target]
    kept = (target.with_name(f"{target.name}.kept-{number}") for number in itertools.count(1))
    path.rename(next(free for free in itertools.chain(own, kept) if not os.path.lexists(free)))


def _files(folder: Path) -> Iterator[Path]:
    return iter([path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()])


def _signature(folder: Path, path: Path) -> str:
    """Returns a digest and name, which tell our files from those that the user has added or edited.

    Of a large file only the size, the ends and the middle are read.
    """
    digest = hashlib.sha256()
    if path.is_symlink():
        digest.update(bytes(path.readlink()))
    elif (size := path.stat().st_size) <= _WHOLE_BYTES and path.suffix != ".safetensors":
        digest.update(path.read_bytes())
    else:
        digest.update(str(size).encode())
        with path.open("rb", buffering=0) as file:
            for position in (0, size // 2, max(size - _END_BYTES, 0)):
                digest.update(os.pread(file.fileno(), _END_BYTES, position))
    return f"{digest.hexdigest()[:16]} {path.relative_to(folder)}"
