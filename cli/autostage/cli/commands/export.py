"""`autostage export`, which writes a checkpoint as a model."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from autostage.cli.local.job import open_job
from autostage.cli.terminal.console import progress_console
from autostage.runtime.export import request
from autostage.runtime.launcher import launcher


def export(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A job's output folder, or one checkpoint's folder.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="A new or empty folder.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="That step's checkpoint, instead of the newest.")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint, by training.keepBest.")] = False,
    ema: Annotated[bool, typer.Option("--ema", help="The moving average of training.emaDecay.")] = False,
    job: Annotated[
        Path | None,
        typer.Option(
            metavar="JOB.yaml", help="Run the job's code: to find frozen weights, and for hooks and on_save."
        ),
    ] = None,
) -> None:
    """Write a checkpoint as a model, as model/ would be at that step. The job may still be running."""
    with ExitStack() as stack:
        assignment = stack.enter_context(open_job(job)).assignment if job else None
        if not job:
            launcher.warm_up(for_jobs=False)
        exported = request.export(request.ExportRequest(source, step, best, ema, assignment), destination)
    for remark in exported.remarks:
        progress_console.print(remark, markup=False, highlight=False, soft_wrap=True)
    print(f"The model of step {exported.step} is in {destination}")
