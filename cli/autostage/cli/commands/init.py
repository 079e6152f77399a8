"""`autostage init`, which writes a first manifest."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import Gpu
from autostage.api.manifests.yaml_files import parse_value
from autostage.cli.scaffolding.draft import Draft, Entry
from autostage.cli.scaffolding.manifest_text import job_name, manifest_text
from autostage.cli.scaffolding.python_source import draft_for_source, import_root
from autostage.cli.scaffolding.recipes import draft_fine_tuning
from autostage.cli.terminal.escaping import printable
from autostage.runtime.topology.nvml import read_gpus

_MANIFEST = "job.yaml"


def init(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|FILE.py",
            help="A Hugging Face model's name or folder, or FILE.py or FILE.py:FUNCTION.",
        ),
    ],
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]", help="With a model: a file, a folder, a glob, or a data set on the Hub."
        ),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Sets a parameter of the entrypoint, as in YAML. Repeatable."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=f"Defaults to {_MANIFEST}, here or beside FILE.py."
        ),
    ] = None,
) -> None:
    """Write a commented manifest that fine-tunes a model on some data, or that trains a Python file's job."""
    given = dict(map(_parameter, param or ()))
    path, draft = _draft(source, data, given, output)
    known = {setting.name: setting for setting in draft.params}
    for name, value in given.items():
        known[name] = known.get(name, Entry(name, value))._replace(value=value, active=True)
    draft.params = list(known.values())
    _write(path, manifest_text(draft, path, _usable_gpus()))
    for note in draft.notes:
        typer.echo(f"Note: {printable(note)}", err=True)
    shown = os.path.relpath(path)
    command = shlex.join(["autostage", "run", shown, "--output", f"runs/{job_name(draft.name)}"])
    print(printable(f"Wrote {shown}, for {draft.entrypoint}. Train it with:\n  {command}"))


def _draft(source: str, data: str | None, given: dict[str, Any], output: Path | None) -> tuple[Path, Draft]:
    """Returns where the manifest goes, and its draft."""
    for text in (source, data or "", json.dumps(given, ensure_ascii=False)):
        if text.encode(errors="replace").decode() != text:
            raise UserError(f"{printable(text)} is not valid UTF-8, which a manifest must be; rename it")
    path = _resolved(output or Path(_MANIFEST))
    file, _, function = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not file.endswith(".py"):
        if data is None:
            raise UserError(
                "give a model and its data, as in `autostage init MODEL chat.jsonl`, or a .py file"
            )
        return path, draft_fine_tuning(source, data, given, path.parent)
    if data is not None:
        raise UserError(f"a Python file's job finds its own data; pass it one with --param NAME={data}")
    root = import_root(code := _resolved(Path(file)))
    if output and path.parent != root:
        raise UserError(
            f"the manifest must be in {root}, from where {code.name} is imported; change --output"
        )
    return root / path.name, draft_for_source(code, function or None, given)


def _resolved(path: Path) -> Path:
    """Keeps the file's own name, which a link's target may not have."""
    return path.parent.resolve() / path.name


def _parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise UserError(f"--param {printable(text)} is not NAME=VALUE")
    try:
        return name, parse_value(value)
    except (yaml.YAMLError, ValueError):
        return name, value


def _usable_gpus() -> list[Gpu]:
    try:
        gpus = read_gpus().gpus
    except UserError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return gpus[: sum(bool(one.strip()) and one.strip() != "-1" for one in visible.split(","))]


def _write(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UserError(f"{path} exists, and is left as it is; name another file with --output") from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror}; name another file with --output"
        ) from None
