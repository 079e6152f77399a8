"""Finds what a `data` parameter names: files, folders, globs, or data sets on the Hub."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autostage.api.errors import UserError
from autostage.runtime.huggingface.data.rows import READERS, DataRow, format_of, read_rows, table_rows
from autostage.runtime.huggingface.params import invalid, require
from autostage.runtime.user_code.frames import summary

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_KEYS = ("path", "config", "split", "revision")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_FORMATS = "JSONL, JSON, Parquet or CSV"
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])")


class RowSource(NamedTuple):
    """A file or a data set, and what tells its contents from any others."""

    read: Callable[[], Iterator[DataRow]]
    files: list[Path]
    selection: str
    """How the files are read, or which part of them."""


def find_sources(field: str, value: Any) -> list[RowSource]:
    """Returns the sources in the order in which they are read. `field` is the parameter's name."""
    if isinstance(value, list) and value:
        return [source for item in value for source in find_sources(field, item)]
    if isinstance(value, dict) and isinstance(value.get("path"), str):
        return [_data_set(field, value)]
    if not (value and isinstance(value, str | os.PathLike)):
        raise invalid(
            field, f" is {value!r:.80}; give a file, a folder, a glob, {{path: NAME}} or a list of these"
        )
    path = Path(value).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_data_set(field, {"path": str(path)})]
    if path.exists():
        files = _in_folder(field, path) if path.is_dir() else [path]
    elif glob.has_magic(str(path)):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [f for match in matches for f in (_below(match) if match.is_dir() else [match])]
        files = [file for file in dict.fromkeys(files) if _holds_rows(file)]
    elif _HUB_NAME.fullmatch(str(value)) and format_of(path) not in READERS and not path.parent.is_dir():
        return [_data_set(field, {"path": str(value)})]
    else:
        raise _unusable(
            field, f"there is no {value}; give a file in the code ConfigMap or on a mounted volume"
        )
    if not files:
        raise _unusable(field, f"{value} has no {_FORMATS} file")
    if format_of(files[0]) not in READERS:
        raise _unusable(
            field,
            f"{value} must be {_FORMATS}, with that suffix; for plain text, use the entrypoint "
            "autostage.runtime.huggingface:causal_lm",
        )
    return [RowSource(partial(read_rows, file), [file], format_of(file)) for file in files]


def require_apart(trained: list[RowSource], held_out: list[RowSource]) -> None:
    """Raises if training would read rows that are to be held out, as a wide glob does."""
    taken = {(file.resolve(), source.selection) for source in trained for file in source.files}
    for source in held_out:
        for file in source.files:
            if (file.resolve(), source.selection) in taken:
                raise _unusable("data", f"it includes {file}, which is in eval_data too; narrow one of them")


def _unusable(field: str, problem: str) -> UserError:
    return UserError(f"spec.params.{field}: {problem}", "InvalidData")


def _holds_rows(file: Path) -> bool:
    return format_of(file) in READERS and file.name not in _METADATA


def _below(folder: Path) -> list[Path]:
    """Returns the files at any depth but the hidden ones, among which a ConfigMap keeps a second copy."""
    names = glob.glob("**/*", root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted(folder / name for name in names if "__MACOSX" not in name and (folder / name).is_file())


def _in_folder(field: str, folder: Path) -> list[Path]:
    files = list(filter(_holds_rows, _below(folder)))
    names = [str(file.relative_to(folder)) for file in files]
    trained = [name for name in names if _TRAINING_SPLIT.search(name.lower())]
    held_out = [name for name in names if _HELD_OUT_SPLIT.search(name.lower()) and name not in trained]
    if trained and held_out:
        raise _unusable(
            field,
            f"{folder} holds both {trained[0]} and {held_out[0]}; choose one split with a glob, such as "
            f"{folder}/**/*{'train' if field == 'data' else 'test'}*",
        )
    return files


def _data_set(field: str, given: dict[str, Any]) -> RowSource:
    """Loads a data set from the Hub, from a folder laid out as there, or one that `save_to_disk` wrote."""
    if unknown := sorted(given.keys() - set(_HUB_KEYS)):
        raise invalid(field, f" has the key {unknown[0]!r}; it takes {', '.join(_HUB_KEYS)}")
    require("datasets")
    import datasets

    datasets.disable_progress_bars()
    name, split = given["path"], given.get("split") or ("train" if field == "data" else "test")
    try:
        if Path(name, "state.json").is_file():
            table = datasets.load_from_disk(name)
            if "split" in given:
                raise ValueError("it was saved without splits")
        elif Path(name, "dataset_dict.json").is_file():
            table = datasets.load_from_disk(name)[split]
        else:
            table = datasets.load_dataset(
                name, given.get("config"), split=split, revision=given.get("revision")
            )
    except Exception as error:
        raise UserError(
            f"spec.params.{field}: the split {split!r} of the data set {name} could not be loaded "
            f"({summary(error)}); check its path, config and split, and set HF_TOKEN in the template for a "
            "private one",
            "InvalidData" if Path(name).exists() else "DownloadFailed",
        ) from None

    def read() -> Iterator[DataRow]:
        return table_rows(f"{name} ({split})", table.with_format(None))

    return RowSource(read, [Path(file["filename"]) for file in table.cache_files], split)
