"""The simulated step of each placer, on PipeDream's layer profiles and four clusters."""

import argparse
import math
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

if __name__ == "__main__":  # Before numpy loads: its idle threads spin, which would count as search time.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from autostage.api.errors import UserError
from autostage.placement.placers.learned.policy import UnusableWeights
from benchmarks.placement.cases import CLUSTERS, MICROBATCHES, Case, cases
from benchmarks.placement.comparison import Conditions, compare, policy_of
from benchmarks.placement.heuristics import has_metis
from benchmarks.placement.report import Outcome, as_json, as_markdown

_MOST_MICROBATCHES = 256


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    parser.add_argument("folder", type=Path, help="of profiles, each saved as NAME.txt")
    parser.add_argument("--graphs", nargs="+", default=[], metavar="NAME", help="by default, all")
    parser.add_argument("--clusters", nargs="+", choices=CLUSTERS, default=[], help="by default, all")
    parser.add_argument("--microbatches", type=int, default=MICROBATCHES, help="in a step")
    parser.add_argument(
        "--seconds", nargs="+", type=float, default=[1, 10], help="CPU times for annealing and learned"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", type=Path, help="a policy other than the shipped one")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--verbose", action="store_true", help="show each search time and number of chunks")
    parser.add_argument("--json", action="store_true", help="print every result, and no summary")
    options = parser.parse_args(arguments)
    if not 1 <= options.microbatches <= _MOST_MICROBATCHES:
        parser.error(f"--microbatches must be from 1 to {_MOST_MICROBATCHES}")
    if not all(0 < seconds < math.inf for seconds in options.seconds):
        parser.error("--seconds must be finite and above 0")
    if options.workers < 1 or options.seed < 0:
        parser.error("--workers must be at least 1, and --seed at least 0")
    conditions = Conditions(tuple(dict.fromkeys(options.seconds)), options.seed, options.weights)
    try:
        chosen = cases(options.folder, options.graphs, options.clusters, options.microbatches)
        policy_of(conditions.weights)
        if not has_metis():
            print("METIS is left out; `pip install pymetis` adds it.", file=sys.stderr)
        outcomes = _outcomes(chosen, conditions, options.workers)
    except UnusableWeights as error:
        sys.exit(f"error: the policy cannot be loaded: {error}; give a trained one with --weights")
    except UserError as error:
        sys.exit(f"error: {error}")
    print(as_json(outcomes) if options.json else as_markdown(outcomes, conditions.seconds, options.verbose))


def _outcomes(chosen: list[Case], conditions: Conditions, workers: int) -> list[Outcome]:
    began, outcomes = time.monotonic(), list[Outcome]()
    with ProcessPoolExecutor(workers) as pool:
        for outcome in (pool.map if workers > 1 else map)(partial(compare, conditions=conditions), chosen):
            outcomes.append(outcome)
            done = f"{time.monotonic() - began:4.0f} s  {len(outcomes)} of {len(chosen)}"
            print(f"{done}: {outcome.graph} on {outcome.cluster}", file=sys.stderr)
    return outcomes


if __name__ == "__main__":
    main()
