"""Wires the commands together, and shows a user's mistake as a message without a traceback."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.cli.commands import (
    demo,
    export,
    fetch,
    init,
    logs,
    plan,
    probe,
    report,
    run,
    sandbox,
    scale,
    status,
    topology,
    train_policy,
    verify,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(init.init)
app.command()(run.run)
app.command()(plan.plan)
app.command()(verify.verify)
app.command()(export.export)
app.command()(report.report)
app.command()(scale.scale)
app.command()(status.status)
app.command()(logs.logs)
app.command()(fetch.fetch)
app.command()(topology.topology)
app.command()(probe.probe)
app.command()(demo.demo)
app.command()(train_policy.train_policy)
app.add_typer(sandbox.app, name="sandbox")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("autostage"))
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Split an unmodified PyTorch model over the free devices, and train it."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale's encoding.
    try:
        app(prog_name="autostage")
    except UserError as error:
        label = ("", "") if error.reason == STOPPED else ("error: ", "bold red")
        Console(stderr=True, soft_wrap=True).print(
            Text.assemble((error.details, "dim"), label, error.message)
        )
        sys.exit(1)
