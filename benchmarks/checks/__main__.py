"""python -m benchmarks.checks [--rounds N]

Runs the demo job in turns with and without its checks. A machine's noise is more than 1% of a step, so the
calls to the checks are timed as well.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from autostage.api.bundled import bundled
from benchmarks.checks.calls import LOG_VARIABLE, SKIP_VARIABLE, Call, read_calls

_ROOT = Path(__file__).parents[2]
_LAST_STEP = 60
"""The command reports it, and a checkpoint comes before it."""


@dataclass
class Run:
    """The times and losses of one run of the demo job."""

    launch_seconds: float
    step_seconds: float
    losses: list[float]
    launch_shares: Counter[str]
    """Of that time, by check. The processes' times are added up, though ranks work side by side."""
    step_shares: Counter[str]


def run_demo(skips_checks: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        log, output, job = Path(folder, "calls"), Path(folder, "out"), bundled("manifests/demo/job.yaml")
        command = [sys.executable, "-m", "benchmarks.checks.launch", "run", job, "--output", output]
        environment = {**os.environ, LOG_VARIABLE: str(log), SKIP_VARIABLE: "1" * skips_checks}
        times, said = [time.monotonic()], list[str]()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, cwd=_ROOT) as run:
            assert run.stderr
            for step in (1, _LAST_STEP):
                while not (line := run.stderr.readline()).startswith(f"step {step}/"):
                    if not line:
                        sys.exit(f"the run ended before step {step}:\n{''.join(said)}")
                    said.append(line)
                times.append(time.monotonic())
            run.terminate()
            run.stderr.read()
        records = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))[:_LAST_STEP]
        calls, (began, first, last) = read_calls(log), times
    return Run(
        first - began,
        mean(record["seconds"] for record in records[1:]),
        [record["loss"] for record in records],
        _shares(calls, began, first),
        _shares(calls, first, last),
    )


def _shares(calls: list[Call], start: float, stop: float) -> Counter[str]:
    shares: Counter[str] = Counter()
    for call in calls:
        if start <= call.began < stop:
            shares[call.check] += call.seconds / (stop - start)  # type: ignore[assignment]
    return shares


def report(rounds: list[tuple[Run, Run]]) -> str:
    """Each round has a run with the checks and one without."""

    def section(title: str, seconds: Callable[[Run], float], shares: Callable[[Run], Counter[str]]) -> str:
        ratios = [seconds(checked) / seconds(unchecked) for checked, unchecked in rounds]
        timed = [shares(checked) for checked, _ in rounds]
        parts = {check: median(each[check] for each in timed) for check in timed[0]}
        return "\n".join(
            [
                f"{title}: {median(seconds(checked) for checked, _ in rounds):.3g} s",
                f"  with over without the checks: {median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})",
                f"  inside the checks: {median(each.total() for each in timed):.2%}",
                *(f"    {check}: {share:.2%}" for check, share in Counter(parts).most_common()),
            ]
        )

    launch = section(
        "Launch to first step (target: 1.10)", lambda r: r.launch_seconds, lambda r: r.launch_shares
    )
    step = section("A step (target: 1.01)", lambda r: r.step_seconds, lambda r: r.step_shares)
    return f"Medians of {len(rounds)} rounds, measured on the CPU\n{launch}\n{step}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="pairs of runs (default: 5)")
    count, rounds = parser.parse_args(arguments).rounds, list[tuple[Run, Run]]()
    if count < 1:
        parser.error("--rounds must be 1 or more")
    for index in range(count):
        runs = {skips: run_demo(skips) for skips in ((False, True), (True, False))[index % 2]}
        pairs = zip(runs[False].losses[:10], runs[True].losses, strict=False)
        if not all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs):
            sys.exit("without its checks the job has other losses, so the two cannot be compared")
        rounds.append((runs[False], runs[True]))
        print(f"round {index + 1} of {count}", file=sys.stderr)
    print(report(rounds))


if __name__ == "__main__":
    main()
