"""`autostage status`, which shows a job in a cluster."""

from datetime import UTC, datetime

from rich.console import Console

from autostage.cli.options import Context, JobName, Namespace


def status(job: JobName, namespace: Namespace = None, context: Context = None) -> None:
    """Show a job in a cluster: its progress and time left, why it waits, its bottleneck and its pods."""
    from autostage.cli.cluster.job import open_cluster_job
    from autostage.cli.cluster.status_view import status_view

    Console().print(status_view(open_cluster_job(job, namespace, context), datetime.now(UTC)))
