"""`autostage logs`, which prints the logs of a job's pods."""

from typing import Annotated

import typer

from autostage.cli.options import Context, JobName, Namespace


def logs(
    job: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, through its restarts.")
    ] = False,
    tail: Annotated[
        int, typer.Option(metavar="N", min=-1, help="Only the last N lines of each pod; -1 for all.")
    ] = -1,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Give each line's time.")] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Print the logs of all of a job's pods in order of time, after that of the pod that failed first."""
    from autostage.cli.cluster.job import open_cluster_job
    from autostage.cli.cluster.log_printer import LogPrinter

    printer = LogPrinter(open_cluster_job(job, namespace, context), timestamps)
    printer.print_existing(None if tail < 0 else tail)
    if follow:
        printer.follow()
