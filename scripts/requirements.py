"""Writes each image's requirements into a folder, so that a change of code does not reinstall them."""

import re
import sys
import tomllib
from pathlib import Path


def is_torch(requirement: str) -> bool:
    return re.split(r"[^\w.-]", requirement)[0] == "torch"


def main(folder: Path) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    without_torch = [entry for entry in project["dependencies"] if not is_torch(entry)]
    tested_torch = list(filter(is_torch, extras["dev"]))
    runtime = [*tested_torch, *without_torch, *extras["transformers"]]
    files = {"operator": without_torch, "torch": tested_torch, "runtime": runtime}
    folder.mkdir(parents=True, exist_ok=True)
    for name, requirements in files.items():
        (folder / f"{name}.txt").write_text("".join(f"{entry}\n" for entry in requirements))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
