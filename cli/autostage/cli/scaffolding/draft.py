"""What a new manifest is to say, before it is put into words."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """A line of the manifest. One that is not `active` is written as a comment, to show what can be set."""

    name: str
    value: Any
    remark: str = ""
    active: bool = True


@dataclass
class Draft:
    """The parts of a manifest that depend on what is trained."""

    name: str
    entrypoint: str
    params: list[Entry]
    training: list[Entry]
    inputs: list[Path]
    """The local files and folders that the job reads, as absolute paths."""
    notes: list[str] = field(default_factory=list)
    """Guesses that the user should check."""


def path_from(folder: Path, path: Path) -> str:
    """Returns how a manifest in `folder` names a file: relatively if it is below, so that they can move."""
    relative = os.path.relpath(path, folder)
    return relative if path.is_relative_to(folder) and not relative.startswith("~") else str(path)
