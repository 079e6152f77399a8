"""`autostage run`, which trains a job on this machine."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from autostage.api.documents.measurements import Measurements
from autostage.api.documents.output_files import GRAPH_FILE
from autostage.api.documents.reports import Progress, steps_trained
from autostage.api.encoding.units import format_seconds
from autostage.api.resources.job import OnChange
from autostage.cli.local.job import open_job
from autostage.cli.options import LinksOption, ManifestArgument
from autostage.cli.terminal.console import progress_console
from autostage.cli.terminal.plan_table import print_plan
from autostage.report import diagnosis
from autostage.runtime import local
from autostage.runtime.launcher.launcher import CheckpointSaved
from autostage.runtime.output.folder import store_report
from autostage.runtime.profiling.request import has_choices, read_stored, store

_LOGGED_STEPS = 10


class _OnChange(StrEnum):
    REFUSE = "Refuse"
    RESUME = "Resume"
    RESTART = "Restart"


def run(
    manifest: ManifestArgument,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Folder for the model, metrics and checkpoints.")
    ],
    measure: Annotated[
        bool, typer.Option(help="Time the model's ops on this machine first, or plan from estimates.")
    ] = True,
    links: LinksOption = None,
    on_change: Annotated[
        _OnChange | None,
        typer.Option(
            case_sensitive=False,
            help="If DIR holds another run: refuse (the default), go on from it, or move it aside.",
        ),
    ] = None,
) -> None:
    """Plan and train a job on this machine, resuming it if DIR holds the same run."""
    with open_job(manifest, links) as job, local.exclusive(output):
        job.assignment.on_change = cast(OnChange, on_change.value) if on_change else None
        local.check_output(job.assignment, output)
        measure = measure and has_choices(job.assignment.spec)
        job.profile = stored = read_stored(output) if measure else None
        plan = job.plan(measure=measure)
        accepted, latest = False, None

        def observe(event: Progress | str) -> None:
            nonlocal accepted
            # Progress shows that the ranks have accepted the folder. A run that they refuse changes nothing.
            if not accepted and isinstance(event, Progress):
                accepted = True
                assert job.graph
                store_report(output, GRAPH_FILE, job.graph.model_dump_json())
                if job.profile and job.profile != stored:
                    store(job.profile, output)
            display.show(event)

        def measured(event: Measurements | CheckpointSaved) -> None:
            nonlocal latest
            latest = event if isinstance(event, Measurements) else latest

        print_plan(plan, progress_console)
        progress_console.print()
        with _ProgressDisplay() as display:
            local.train(job.assignment, plan, output, observe, measured)
            if latest:
                found = diagnosis.measured(plan, latest)
                display.show(f"{latest.samples_per_second:,.1f} samples/s. {found.finding} {found.advice}")
            if display.latest:
                display.show(f"The job {steps_trained(display.latest.first_step, display.latest.step)}.")
    print(f"The model is in {output / 'model'}")


class _ProgressDisplay(Bar):
    """Prints a line for each tenth of the run, and on a terminal a progress bar too."""

    def __init__(self) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        super().__init__(
            *columns,
            console=progress_console,
            transient=True,
            refresh_per_second=2,
            disable=not progress_console.is_terminal,
        )
        self._task = self.add_task("starting", total=None)
        self.latest: Progress | None = None

    def show(self, event: Progress | str) -> None:
        if isinstance(event, str):
            self._say(event)
            return
        self.latest, steps = event, event.last_step or event.step
        if event.eval_loss is not None:
            self._say(f"step {event.step}/{steps}  {event.evaluation_text()}")
        if not event.step_seconds:
            return
        figures = f"loss {event.loss:.4f}  {format_seconds(event.step_seconds)}"
        self.update(self._task, completed=event.step, total=steps, description=figures)
        if event.step in (1, steps) or event.step % max(1, steps // _LOGGED_STEPS) == 0:
            self._say(f"step {event.step}/{steps}  {figures}")

    def _say(self, text: str) -> None:
        self.console.print(text, markup=False, highlight=False, soft_wrap=True)
