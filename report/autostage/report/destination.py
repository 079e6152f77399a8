"""Writes a report's files, and refuses to overwrite any file but an earlier report."""

from pathlib import Path

from autostage.api.errors import UserError

PAGE = "<!doctype html><!-- autostage report -->"
"""The first characters of every page, by which an earlier report is recognised."""
TRACE = '{"otherData": {"generator": "autostage report"}'
"""The first characters of every trace."""


def check_destination(path: Path, beginning: str) -> None:
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder; give a file's name")
        if not path.parent.is_dir():
            raise UserError(f"{path}: there is no folder {path.parent}; make it, or choose another")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(beginning)) not in (b"", beginning.encode()):
                    raise UserError(f"{path} exists and is not an earlier report's; choose another name")
    except OSError as error:
        raise _unwritable(path, error) from error


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"{path}: cannot be written: {error.strerror}; choose another place")
