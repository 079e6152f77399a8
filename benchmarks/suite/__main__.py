"""The planner's simulated step against the best tuned baseline, for each model and cluster."""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from benchmarks.suite.clusters import CLUSTERS
from benchmarks.suite.comparison import compare
from benchmarks.suite.graphs import graph_file
from benchmarks.suite.models import SUITE
from benchmarks.suite.report import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUITE, default=list(SUITE))
    parser.add_argument("--clusters", nargs="+", choices=CLUSTERS, default=list(CLUSTERS))
    parser.add_argument("--seeds", type=int, default=5, help="how many times the costs are perturbed")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--retrace", action="store_true", help="ignore the cached graphs")
    parser.add_argument("--verbose", action="store_true", help="show both setups of every pair")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.workers) < 1:
        parser.error("--seeds and --workers must be at least 1")
    for name in arguments.models:
        graph_file(name, SUITE[name], arguments.retrace)
    started, outcomes = time.monotonic(), []
    with ProcessPoolExecutor(arguments.workers) as pool:
        pairs = product(arguments.models, arguments.clusters)
        for future in [pool.submit(compare, model, cluster, arguments.seeds) for model, cluster in pairs]:
            outcome = future.result()
            outcomes.append(outcome)
            ratio = f"{outcome.ratio:.3f}" if outcome.baselines else "no baseline fits"
            seconds = time.monotonic() - started
            print(f"{seconds:4.0f} s  {outcome.model} on {outcome.cluster}: {ratio}", file=sys.stderr)
    print(report(outcomes, arguments.verbose))


if __name__ == "__main__":
    main()
