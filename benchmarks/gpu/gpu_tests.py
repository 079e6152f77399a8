"""Runs the tests marked `gpu`, within a time limit."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu import processes

_MARKED = re.compile(r"mark\.(real_)?gpu\b|gpus\.in_process")
_SUMMARY_SECONDS = 10
_WORKERS = 4


@dataclass
class Outcome:
    """The counts of one pytest run, and the names of the tests that failed."""

    passed: int = 0
    skipped: int = 0
    failed: list[str] = field(default_factory=list)
    error: str | None = None


def marked_files() -> list[str]:
    """Collecting the other files would import the operator's libraries."""
    files = sorted(processes.ROOT.glob("tests/**/test_*.py"))
    return [str(file) for file in files if _MARKED.search(file.read_text("utf-8"))]


def run(
    selection: Sequence[str], folder: Path, seconds: float, environment: Mapping[str, str], parallel: bool
) -> Outcome:
    log, results = folder / "tests.log", folder / "tests.xml"
    results.unlink(missing_ok=True)
    arguments = ["-m", "pytest", "-m", "gpu and not slow and not cluster", f"--junitxml={results}"]
    arguments += ["--continue-on-collection-errors", *(selection or marked_files())]
    if parallel and find_spec("xdist"):
        arguments.append(f"--numprocesses={_WORKERS}")
    process, outcome = processes.start_python(arguments, log, environment), Outcome()
    try:
        process.wait(seconds - _SUMMARY_SECONDS)
    except subprocess.TimeoutExpired:
        outcome.error = f"stopped after {seconds:.0f} s; give the run more with GPU_ARGS=--minutes=N"
        process.send_signal(signal.SIGINT)  # pytest then reports on what it has run.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SUMMARY_SECONDS)
    finally:
        processes.end(process)
    for case in ElementTree.parse(results).iterfind(".//testcase[@name]") if results.exists() else ():
        if case.find("failure") is not None or case.find("error") is not None:
            outcome.failed.append(f"{case.get('classname')}.{case.get('name')}".strip("."))
        elif case.find("skipped") is not None:
            outcome.skipped += 1
        else:
            outcome.passed += 1
    if process.returncode and not (outcome.failed or outcome.error):
        outcome.error = processes.last_error(log)
    return outcome
