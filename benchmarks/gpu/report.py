"""The results, as Markdown for people and as JSON for programs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.gpu.comparison import Run
from benchmarks.gpu.gpu_tests import Outcome
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.techniques import VARIANTS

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
_TECHNIQUE_COLUMNS = {
    "technique": "Technique",
    "against": "Against",
    "step_seconds": "Step, ms",
    "predicted_step_seconds": "Plan, ms",
    "speed_ratio": "Speed",
    "allocated_bytes": "Tensors, GiB",
    "predicted_bytes": "Plan, GiB",
    "memory_ratio": "Memory",
}
_KERNEL_COLUMNS = {
    "kernel": "Kernel, forward and backward",
    "call_seconds": "Call, ms",
    "plain_call_seconds": "Plain PyTorch, ms",
    "speed_ratio": "Speed",
}
Row = dict[str, str | float | None]


@dataclass
class Report:
    """All results of one `make test-gpu`."""

    machine: Machine
    tests: Outcome = field(default_factory=Outcome)
    runs: list[Run] = field(default_factory=list)
    """In pairs: Autostage, and then the hand-written loop."""
    techniques: list[Run] = field(default_factory=list)
    kernels: list[Row] | str = field(default_factory=list)
    """Or why there are none."""
    seconds: float = 0

    @property
    def failures(self) -> list[str]:
        failures = [f"test {name}" for name in self.tests.failed]
        failures += [f"tests: {self.tests.error}"] if self.tests.error else []
        failures += [f"kernels: {self.kernels}"] if isinstance(self.kernels, str) else []
        failed = (run for run in (*self.runs, *self.techniques) if run.error)
        return failures + [f"{_title(run)}, {run.contender}: {run.error}" for run in failed]

    def rows(self) -> list[Row]:
        return [_row(*pair) for pair in zip(self.runs[::2], self.runs[1::2], strict=True)]

    def technique_rows(self) -> list[Row]:
        runs = {run.contender: run for run in self.techniques}
        return [_technique_row(run, runs.get(VARIANTS[name].against or "")) for name, run in runs.items()]

    def markdown(self) -> str:
        machine, tests, rows = self.machine, self.tests, self.rows()
        where = f"{machine.cards} x {machine.card}, CUDA {machine.cuda}"
        lines = [
            f"# {where if machine.cuda else 'Stand-in GPUs and small models: the times are those of a CPU'}",
            "",
            f"torch {machine.torch}, Python {machine.python}, {self.seconds:.0f} s in all. "
            f"Tests: {tests.passed} passed, {len(tests.failed)} failed, {tests.skipped} skipped.",
            *_table(_COLUMNS, rows),
            *_table(_TECHNIQUE_COLUMNS, self.technique_rows()),
            *_table(_KERNEL_COLUMNS, [] if isinstance(self.kernels, str) else self.kernels),
        ]
        misses = [f"{row['model']}, {row['mode']}: {miss}" for row in rows for miss in _misses(row)]
        misses += [
            f"{row['technique']}: {miss}" for row in self.technique_rows() for miss in _memory_misses(row)
        ]
        skipped = (run for run in (*self.runs, *self.techniques) if run.skipped)
        skips = list(dict.fromkeys(f"{_title(run)}: {run.skipped}" for run in skipped))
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
        whole = asdict(self) | {
            "comparisons": self.rows(),
            "technique_comparisons": self.technique_rows(),
            "failures": self.failures,
        }
        (folder / "report.json").write_text(json.dumps(whole, indent=2) + "\n")


def _mode(run: Run) -> str:
    return "compiled" if run.compiled else "eager"


def _title(run: Run) -> str:
    return f"{run.model}, {_mode(run)}"


def _usual(run: Run, key: str) -> float | None:
    return median(turn[key] for turn in run.turns) if run.turns else None


def _ratio(first: Run, second: Run, key: str) -> float | None:
    """The median over the rounds, in each of which both took a turn."""
    ratios = [one[key] / other[key] for one, other in zip(first.turns, second.turns, strict=False)]
    return median(ratios) if ratios else None


def _technique_row(run: Run, against: Run | None) -> Row:
    return {
        "technique": run.contender,
        "against": against.contender if against else None,
        **{key: _usual(run, key) for key in ("step_seconds", "allocated_bytes")},
        "predicted_step_seconds": run.predicted_step_seconds,
        "predicted_bytes": run.predicted_bytes,
        "speed_ratio": _ratio(against, run, "step_seconds") if against else None,
        "memory_ratio": _ratio(run, against, "allocated_bytes") if against else None,
    }


def _row(ours: Run, by_hand: Run) -> Row:
    return {
        "model": ours.model,
        "mode": _mode(ours),
        "batch": ours.batch,
        **{key: _usual(ours, key) for key in ("step_seconds", "allocated_bytes", "reserved_bytes")},
        **{f"by_hand_{key}": _usual(by_hand, key) for key in ("step_seconds", "allocated_bytes")},
        "predicted_step_seconds": ours.predicted_step_seconds,
        "predicted_bytes": ours.predicted_bytes,
        "speed_ratio": _ratio(by_hand, ours, "step_seconds"),
    }


def _misses(row: Row) -> list[str]:
    misses = []
    if row["speed_ratio"] and row["speed_ratio"] < SPEED_TARGET:
        misses.append(f"slower than {SPEED_TARGET} times the hand-written loop")
    return misses + _memory_misses(row)


def _memory_misses(row: Row) -> list[str]:
    is_over = row["allocated_bytes"] and row["allocated_bytes"] > row["predicted_bytes"]
    return ["its tensors take more memory than the plan predicts"] if is_over else []


def _table(columns: dict[str, str], rows: list[Row]) -> list[str]:
    lines = [_line([_cell(key, row[key]) for key in columns]) for row in rows]
    return ["", _line(list(columns.values())), _line(["---"] * len(columns)), *lines] if rows else []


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
