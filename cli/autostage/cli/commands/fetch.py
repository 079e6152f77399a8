"""`autostage fetch`, which copies a cluster job's output to this machine."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from autostage.api.encoding.units import format_bytes, format_count
from autostage.api.errors import UserError
from autostage.cli.options import Context, JobName, Namespace
from autostage.cli.terminal.console import progress_console
from autostage.cli.terminal.escaping import printable
from autostage.runtime.output.folder import MODEL

if TYPE_CHECKING:
    from autostage.cli.cluster.connection import Connection
    from autostage.cli.fetching.pod import OutputSource


def fetch(
    job: JobName,
    destination: Annotated[
        Path | None,
        typer.Argument(metavar="[DESTINATION]", help="A local folder. Defaults to the job's name."),
    ] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also fetch the checkpoints.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Fetch the whole output folder.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Fetch just this file or folder of the output. Repeatable."),
    ] = None,
    claim: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For a deleted job: its claim. JOB is then the folder in the claim."
        ),
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="Any image with Python. Defaults to the job's.")
    ] = None,
    user: Annotated[
        int | None,
        typer.Option(metavar="UID", min=0, help="Who reads the files. Defaults to the job's user."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long the pod may take to start.")
    ] = 600,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Copy a job's models, metrics and plan from the cluster. Run it again to resume or to update."""
    from autostage.cli.fetching.destination import open_destination
    from autostage.cli.fetching.pod import reading_pod
    from autostage.cli.fetching.remote import RemoteFolder
    from autostage.cli.fetching.transfer import CHECKPOINTS, RESULTS, OutputTransfer

    if only and (checkpoints or everything):
        raise UserError("--only names all that is fetched; leave out --checkpoints and --all")
    names = [_inside(path, "--only") for path in only or ()]
    names = names or (["."] if everything else [*RESULTS, *(CHECKPOINTS if checkpoints else ())])
    connection, source = _source(job, claim, image, namespace, context)
    root = destination or Path(PurePosixPath(job).name or source.claim)
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    with (
        open_destination(root, source.run) as local,
        reading_pod(connection, source, user, timeout, _say) as connect,
        closing(RemoteFolder(connect, _say)) as remote,
        Progress(
            *columns, console=progress_console, transient=True, disable=not progress_console.is_terminal
        ) as bar,
    ):
        task = bar.add_task("", total=None)
        transfer = OutputTransfer(
            remote, local, _say, lambda done, total: bar.update(task, completed=done, total=total)
        )
        paths = [PurePosixPath(file.path) for file in transfer.run(names)]
    place = printable(f"{source.path} on the claim {source.claim}")
    for name in names if only else ():
        if not any(path.is_relative_to(name) for path in paths):
            raise UserError(f"there is no file {printable(name)} in {place}")
    if not paths:
        raise UserError(f"{place} holds no output yet")
    if not only and not any(path.parts[0] == MODEL for path in paths):
        _say("There is no model yet. `autostage export` makes one from what --checkpoints fetches.")
    copied = format_bytes(transfer.copied_bytes)
    print(f"{root} has {format_count(len(paths), 'file')} of {printable(job)}; {copied} were copied.")


def _source(
    name: str, claim: str | None, image: str | None, namespace: str | None, context: str | None
) -> "tuple[Connection, OutputSource]":
    from autostage.cli.cluster.connection import NOT_FOUND, Connection
    from autostage.cli.cluster.job import open_cluster_job
    from autostage.cli.fetching.pod import OutputSource

    if claim:
        path = _inside(name, "with --claim, JOB")
        connection, source = Connection(namespace, context), OutputSource(claim, path, "", f"{claim}/{path}")
    else:
        try:
            job = open_cluster_job(name, namespace, context)
        except UserError as error:
            if error.reason != NOT_FOUND:
                raise
            raise UserError(f"{error}. For a deleted job's output, pass --claim", NOT_FOUND) from None
        connection, source = job.connection, OutputSource.of(job)
    if not (image := image or source.image):
        raise UserError(
            "the job's image is not known; pass --image with any that has Python, as python:3-slim"
        )
    return connection, replace(source, image=image)


def _inside(text: str, subject: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts:
        raise UserError(f"{subject} takes a relative path without `..`, not {printable(text)}")
    return str(path)


def _say(text: str) -> None:
    progress_console.print(printable(text), markup=False, highlight=False, soft_wrap=True)
