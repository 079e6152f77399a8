"""Mean job completion time under Autostage's admission, against gangs of the best fixed size (simulated)."""

import argparse
from statistics import geometric_mean, mean, quantiles

from benchmarks.scheduling.elastic import Replay
from benchmarks.scheduling.fixed import best_sizes, completion_seconds
from benchmarks.scheduling.speeds import MODELS, Model
from benchmarks.scheduling.workload import workload

_COLUMNS = ("Load", "Fixed size", "Autostage", "Ratio", "Ratio at the 99th percentile", "Restarts a job")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    parser.add_argument("--loads", nargs="+", type=float, default=[0.5, 0.8, 0.95])
    parser.add_argument("--jobs", type=int, default=300, help="in each workload")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="one for each workload")
    parser.add_argument("--misjudgement", type=float, default=0.2, help="of job lengths, by the scheduler")
    options = parser.parse_args()
    if (
        options.jobs < 2
        or min(options.seeds) < 0
        or not (min(options.loads) > 0 and options.misjudgement >= 0)
    ):
        parser.error("--jobs must be at least 2, --loads above 0, and --seeds and --misjudgement at least 0")
    models = list(map(Model, MODELS))
    print("Mean completion time (simulated). A ratio is the fixed size's over Autostage's, with its range.\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    for load in options.loads:
        rows = []
        for seed in options.seeds:
            jobs = workload(models, options.jobs, load, seed)
            fixed, ours = completion_seconds(jobs, best_sizes(jobs)), Replay(jobs, options.misjudgement, seed)
            tail = quantiles(fixed, n=100)[-1] / quantiles(ours.completion_seconds, n=100)[-1]
            rows.append((mean(fixed), mean(ours.completion_seconds), tail, ours.interruptions / len(jobs)))
        theirs, own, tails, restarts = zip(*rows, strict=True)
        ratios = [a / b for a, b in zip(theirs, own, strict=True)]
        print(
            f"| {load:.0%} | {mean(theirs) / 60:.0f} min | {mean(own) / 60:.0f} min | "
            f"{geometric_mean(ratios):.2f} "
            f"({min(ratios):.2f}-{max(ratios):.2f}) | {geometric_mean(tails):.2f} | {mean(restarts):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
