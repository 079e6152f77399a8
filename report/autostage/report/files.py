"""Reads a report's inputs from an output folder or a plan file."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from autostage.api.base import Versioned
from autostage.api.documents.graph import Graph
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.output_files import GRAPH_FILE, MEASUREMENTS_FILE, METRICS_FILE, PLAN_FILE
from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_count
from autostage.api.errors import UserError
from autostage.report.history import MOST_NAMES, BestValue, History
from autostage.report.inputs import ReportInputs

Document = TypeVar("Document", bound=Versioned)


class _Checkpoint(BaseModel):
    """What a report needs of a checkpoint.json: `training.keepBest` as it stood before that step."""

    step: int = 0
    best: BestValue | None = None


def read_plan_file(path: Path) -> ReportInputs:
    return ReportInputs(path.stem, _read_plan(path))


def read_folder(folder: Path) -> ReportInputs:
    """Needs a valid plan. Any other file that is damaged is left out, with a notice."""
    if not (folder / PLAN_FILE).exists():
        raise UserError(
            f"{folder}: holds no {PLAN_FILE}; give the folder that `autostage run --output` or a job wrote",
            "InvalidFile",
        )
    plan, notices = _read_plan(folder / PLAN_FILE), list[str]()
    graph = _read_optional(Graph, folder / GRAPH_FILE, notices)
    measurements = _read_optional(Measurements, folder / MEASUREMENTS_FILE, notices)
    history = _read_history(folder / METRICS_FILE, notices)
    saved = _newest_checkpoint(folder)
    history.find_best(saved.best, saved.step)
    return ReportInputs(folder.resolve().name, plan, graph, measurements, history, notices)


def _read_plan(path: Path) -> Plan:
    try:
        return _read(Plan, path)
    except UserError as error:
        raise UserError(
            f"{path}: not a readable plan ({error}); give what `autostage plan -o json` prints", error.reason
        ) from error


def _read_optional(kind: type[Document], path: Path, notices: list[str]) -> Document | None:
    try:
        return _read(kind, path) if path.exists() else None
    except UserError as error:
        notices.append(f"{path.name} cannot be read ({error}), and is left out.")
        return None


def _read(kind: type[Document], path: Path) -> Document:
    try:
        return kind.from_json(path.read_bytes())
    except OSError as error:
        raise UserError(str(error.strerror), "InvalidFile") from error
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise UserError(problem, "InvalidFile") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"not valid JSON: {error}", "InvalidFile") from error


def _read_history(path: Path, notices: list[str]) -> History:
    try:
        with path.open("rb") as lines:
            history = History.of_lines(lines)
    except FileNotFoundError:
        return History()
    except OSError as error:
        notices.append(f"{path.name} cannot be read ({error.strerror}), and is left out.")
        return History()
    if history.has_more_names:
        notices.append(f"Only the first {MOST_NAMES} values of steps, and of evaluations, are plotted.")
    if history.unread_lines:
        notices.append(f"{format_count(history.unread_lines, 'line')} of {path.name} could not be read.")
    return history


def _newest_checkpoint(folder: Path) -> _Checkpoint:
    for path in sorted(folder.glob("checkpoints/step-*/checkpoint.json"), reverse=True):
        with suppress(OSError, ValidationError):
            return _Checkpoint.model_validate_json(path.read_bytes())
    return _Checkpoint()
