"""`autostage sandbox up` and `down`, which start and stop a local cluster."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="A local Kubernetes cluster with the operator installed.", no_args_is_help=True)

Folder = Annotated[
    Path, typer.Option("--dir", metavar="DIR", help="The folder that holds the sandbox's files.")
]


def show_progress() -> None:
    """Print the sandbox's steps on stderr."""
    logger = logging.getLogger("autostage.sandbox")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@app.command()
def up(
    folder: Folder,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Also run a Prometheus, with the chart's alert rules.")
    ] = False,
) -> None:
    """Start a cluster of two CPU nodes, and return once the operator is ready."""
    from autostage.sandbox import lifecycle
    from autostage.sandbox.addons.prometheus import prometheus_url

    show_progress()
    sandbox = lifecycle.up(folder, prometheus=prometheus)
    if prometheus:
        typer.echo(f"Prometheus is at {prometheus_url(sandbox)}", err=True)
    typer.echo(f"The sandbox is ready. Claims are folders in {sandbox.volumes}. To use it:", err=True)
    kubeconfig, programs = shlex.quote(str(sandbox.kubeconfig)), shlex.quote(str(sandbox.bin))
    typer.echo(f'export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH"')


@app.command()
def down(folder: Folder) -> None:
    """Stop the cluster and its pods. The files of its claims stay in DIR/volumes."""
    from autostage.sandbox import lifecycle

    stopped = lifecycle.down(folder)
    typer.echo(
        f"Stopped the sandbox in {folder}." if stopped else f"No sandbox is running in {folder}.", err=True
    )
