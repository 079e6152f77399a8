"""The operator with many jobs on a real API server, against a bare kopf handler."""

import argparse
import sys
from statistics import median

from autostage.api.errors import UserError
from benchmarks.operator.trial import measure

_JOBS_FOR_A_NODE = 5
_COLUMNS = (
    "Jobs",
    "Nodes",
    "Jobs a second",
    "Bare handler's",
    "Ratio",
    "Peak MB",
    "Idle writes",
    "Idle CPU",
    "Handover",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operator", description=__doc__)
    parser.add_argument("--jobs", nargs="+", type=int, default=[100, 300, 1000])
    parser.add_argument("--rounds", type=int, default=2, help="in which the two take turns")
    options = parser.parse_args()
    if min(options.jobs) < 20 or options.rounds < 1:
        parser.error("--jobs must be at least 20, and --rounds at least 1")
    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}", flush=True)
    for jobs in options.jobs:
        nodes = -(-jobs // _JOBS_FOR_A_NODE)
        orders = ((True, False)[:: -1 if turn % 2 else 1] for turn in range(options.rounds))
        rounds = [{side: measure(jobs, nodes, side) for side in order} for order in orders]
        ours, bare = ([one[side] for one in rounds] for side in (True, False))
        ratios = [a.jobs_per_second / b.jobs_per_second for a, b in zip(ours, bare, strict=True)]
        handovers = [seconds for one in ours for seconds in one.handover_seconds]
        cells = (
            f"{jobs:,} | {nodes}",
            *(f"{median(one.jobs_per_second for one in side):.1f}" for side in (ours, bare)),
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            f"{max(one.peak_megabytes for one in ours):.0f}",
            f"{sum(one.idle_writes for one in ours)}",
            f"{max(one.idle_core_share for one in ours):.0%}",
            f"{median(handovers):.2f} s (at most {max(handovers):.2f})",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
