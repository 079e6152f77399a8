"""Evaluates a study's points in order, and prints and writes the finished ones however it ends."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autostage.api.documents.reports import STOPPED
from autostage.api.encoding.units import format_seconds
from autostage.api.errors import UserError
from autostage.cli.scaling.evaluator import PointEvaluator
from autostage.cli.scaling.table import print_study
from autostage.cli.terminal.console import progress_console
from autostage.report.scaling.csv_file import write_csv
from autostage.report.scaling.study import PointFailure, PointResult, Study

_CSV_NAME = "scaling.csv"


def run_study(study: Study, evaluator: PointEvaluator, output: Path | None) -> None:
    if output:
        with _writing(output):
            output.mkdir(parents=True, exist_ok=True)
            (output / _CSV_NAME).touch()
    try:
        _evaluate_all(study, evaluator, output)
    except (KeyboardInterrupt, UserError) as error:
        if isinstance(error, UserError) and error.reason != STOPPED:
            raise
        message = f"Stopped after {len(study.points)} of {len(study.sweep.settings)} points."
        raise UserError(message, STOPPED) from None
    finally:
        if study.points:
            _publish(study, output)
    if not study.results:
        raise UserError("no point could run; the lines under each table say why")


def _evaluate_all(study: Study, evaluator: PointEvaluator, output: Path | None) -> None:
    settings = study.sweep.settings
    with _recording_stop_signals() as was_signalled:
        for number, setting in enumerate(settings, 1):
            if was_signalled():
                raise KeyboardInterrupt
            _say(f"[{number}/{len(settings)}] {study.sweep.describe(setting)} ...")
            study.points[setting] = point = evaluator.evaluate(setting)
            _say(f"  {_outcome(study, point)}")
            if output:  # after each point, so that not even a kill loses them
                with _writing(output):
                    write_csv(study, output / _CSV_NAME)


@contextmanager
def _recording_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether SIGINT or SIGTERM has arrived.

    The launcher handles these signals while its children run, and loses one that arrives as they finish.
    """
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    os.set_blocking(writable, False)
    with os.fdopen(readable, "rb", buffering=0) as signals, os.fdopen(writable, "wb"):
        previous = signal.set_wakeup_fd(writable)
        try:
            yield lambda: not {signal.SIGINT, signal.SIGTERM}.isdisjoint(signals.read() or b"")
        finally:
            signal.set_wakeup_fd(previous)


def _outcome(study: Study, point: PointResult | PointFailure) -> str:
    if isinstance(point, PointFailure):
        return point.label
    return f"{study.mode}: {format_seconds(point.step_seconds)} a step, limited by {point.diagnosis.cause}"


def _publish(study: Study, output: Path | None) -> None:
    print_study(study)
    if output is None:
        return
    from autostage.report.scaling.plots import write_plots

    with _writing(output):
        files = [output / _CSV_NAME, *write_plots(study, output)]
    _say(f"Wrote {', '.join(map(str, files))}")


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"--output {output} cannot be written: {error.strerror}"
        raise UserError(f"{problem}; choose another folder") from None


def _say(text: str) -> None:
    progress_console.print(text, markup=False, highlight=False, soft_wrap=True)
