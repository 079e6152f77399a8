"""The results, as Markdown for people and as JSON for programs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.gpu.comparison import Run
from benchmarks.gpu.gpu_tests import Outcome
from benchmarks.gpu.machine import Machine

SPEED_TARGET = 0.97
_COLUMNS = {
    "model": "Model",
    "mode": "Mode",
    "batch": "Batch",
    "step_seconds": "Step, ms",
    "predicted_step_seconds": "Plan, ms",
    "by_hand_step_seconds": "By hand, ms",
    "speed_ratio": "Speed against by hand",
    "allocated_bytes": "Tensors, GiB",
    "predicted_bytes": "Plan, GiB",
    "reserved_bytes": "Reserved, GiB",
    "by_hand_allocated_bytes": "By hand's tensors, GiB",
}
Row = dict[str, str | float | None]


@dataclass
class Report:
    """All results of one `make test-gpu`."""

    machine: Machine
    tests: Outcome = field(default_factory=Outcome)
    runs: list[Run] = field(default_factory=list)
    """In pairs: Autostage, and then the hand-written loop."""
    seconds: float = 0

    @property
    def failures(self) -> list[str]:
        failures = [f"test {name}" for name in self.tests.failed]
        failures += [f"tests: {self.tests.error}"] if self.tests.error else []
        return failures + [f"{_title(run)}, {run.contender}: {run.error}" for run in self.runs if run.error]

    def rows(self) -> list[Row]:
        return [_row(*pair) for pair in zip(self.runs[::2], self.runs[1::2], strict=True)]

    def markdown(self) -> str:
        machine, tests, rows = self.machine, self.tests, self.rows()
        where = f"{machine.cards} x {machine.card}, CUDA {machine.cuda}"
        lines = [
            f"# {where if machine.cuda else 'Stand-in GPUs and small models: the times are those of a CPU'}",
            "",
            f"torch {machine.torch}, Python {machine.python}, {self.seconds:.0f} s in all. "
            f"Tests: {tests.passed} passed, {len(tests.failed)} failed, {tests.skipped} skipped.",
            "",
            _line(list(_COLUMNS.values())),
            _line(["---"] * len(_COLUMNS)),
            *(_line([_cell(key, row[key]) for key in _COLUMNS]) for row in rows),
        ]
        misses = [f"{row['model']}, {row['mode']}: {miss}" for row in rows for miss in _misses(row)]
        skips = list(dict.fromkeys(f"{_title(run)}: {run.skipped}" for run in self.runs if run.skipped))
        sections = {
            "Failed": self.failures,
            "Missed targets": misses if machine.cuda else [],
            "Skipped": skips,
        }
        for heading, items in sections.items():
            lines += ["", f"## {heading}", "", *(f"- {item}" for item in items)] if items else []
        return "\n".join(lines) + "\n"

    def write(self, folder: Path) -> None:
        (folder / "report.md").write_text(self.markdown(), "utf-8")
        whole = asdict(self) | {"comparisons": self.rows(), "failures": self.failures}
        (folder / "report.json").write_text(json.dumps(whole, indent=2) + "\n")


def _mode(run: Run) -> str:
    return "compiled" if run.compiled else "eager"


def _title(run: Run) -> str:
    return f"{run.model}, {_mode(run)}"


def _row(ours: Run, by_hand: Run) -> Row:
    def usual(run: Run, key: str) -> float | None:
        return median(turn[key] for turn in run.turns) if run.turns else None

    pairs = zip(ours.turns, by_hand.turns, strict=False)
    ratios = [theirs["step_seconds"] / own["step_seconds"] for own, theirs in pairs]
    return {
        "model": ours.model,
        "mode": _mode(ours),
        "batch": ours.batch,
        **{key: usual(ours, key) for key in ("step_seconds", "allocated_bytes", "reserved_bytes")},
        **{f"by_hand_{key}": usual(by_hand, key) for key in ("step_seconds", "allocated_bytes")},
        "predicted_step_seconds": ours.predicted_step_seconds,
        "predicted_bytes": ours.predicted_bytes,
        "speed_ratio": median(ratios) if ratios else None,
    }


def _misses(row: Row) -> list[str]:
    misses = []
    if row["speed_ratio"] and row["speed_ratio"] < SPEED_TARGET:
        misses.append(f"slower than {SPEED_TARGET} times the hand-written loop")
    if row["allocated_bytes"] and row["allocated_bytes"] > row["predicted_bytes"]:
        misses.append("its tensors take more memory than the plan predicts")
    return misses


def _cell(key: str, value: str | float | None) -> str:
    if value is None:
        return "-"
    if key.endswith("_seconds"):
        return f"{value * 1000:.1f}"
    if key.endswith("_bytes"):
        return f"{value / 2**30:.2f}"
    return f"{value:.2f}" if key.endswith("_ratio") else str(value)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
