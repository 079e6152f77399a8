"""How a command names a job in a cluster."""

from typing import Annotated

import typer

JobName = Annotated[str, typer.Argument(metavar="JOB", help="The name of an AutoParallelJob.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="The job's namespace. Defaults to kubectl's."),
]
Context = Annotated[
    str | None, typer.Option(metavar="NAME", help="A context of the kubeconfig. Defaults to the current one.")
]
