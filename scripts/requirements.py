"""Writes each image's requirements into a folder, so that a change of code does not reinstall them."""

import re
import sys
import tomllib
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

_IN_RUNTIME_IMAGE = ("transformers", "tensorboard", "mlflow", "wandb")
"""The extras that a job can use with nothing but a manifest."""


def is_torch(requirement: str) -> bool:
    return re.split(r"[^\w.-]", requirement)[0] == "torch"


def expand(groups: dict[str, list[Any]], name: str) -> Iterator[str]:
    """Yields the requirements of a dependency group, with those of the groups that it includes."""
    for entry in groups[name]:
        yield from [entry] if isinstance(entry, str) else expand(groups, entry["include-group"])


def main(folder: Path) -> None:
    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    groups, extras = pyproject["dependency-groups"], pyproject["project"]["optional-dependencies"]
    tested_torch = list(filter(is_torch, extras["dev"]))
    optional = [entry for name in _IN_RUNTIME_IMAGE for entry in extras[name]]
    runtime = [*tested_torch, *filterfalse(is_torch, expand(groups, "runtime")), *optional]
    files = {"operator": list(expand(groups, "operator")), "torch": tested_torch, "runtime": runtime}
    folder.mkdir(parents=True, exist_ok=True)
    for name, requirements in files.items():
        (folder / f"{name}.txt").write_text("".join(f"{entry}\n" for entry in requirements))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
