"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from autostage.api.errors import UserError
from autostage.cli.local.links import NO_LINKS

ManifestArgument = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="An AutoParallelJob manifest.")]
ValuesOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="VALUES.yaml",
        help="With --cluster: the chart's values, for its networks, GPUs and default template. Repeatable.",
    ),
]
LinksOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Cost links by what `autostage probe -o json` printed. "
        f"`{NO_LINKS}` ignores the figures that are stored for this machine.",
    ),
]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="The name of an AutoParallelJob.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="The job's namespace. Defaults to kubectl's."),
]
Context = Annotated[
    str | None, typer.Option(metavar="NAME", help="A context of the kubeconfig. Defaults to the current one.")
]


class OutputFormat(StrEnum):
    """The choices of `--output` in commands that print their result."""

    TABLE = "table"
    JSON = "json"


def check_values_have_cluster(values: list[Path] | None, cluster: Path | None) -> None:
    if values and not cluster:
        raise UserError("--values describes a cluster's hardware; add --cluster NODES.yaml, or leave it out")
