"""What learning adds: policies with a part left out, trained alike, on the placement benchmark's cases."""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np

from autostage.api.errors import UserError
from autostage.cli.commands.train_policy import traced_examples
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.to_split import split_of
from autostage.placement.placers.learned.policy import SHIPPED, Policy, Variant
from autostage.placement.placers.learned.search import best_placement
from autostage.placement.placers.learned.training.dataset import TaskDataset
from autostage.placement.placers.learned.training.trainer import PolicyTrainer, TrainerSettings
from autostage.placement.search.budget import Deadline, PacedBudget
from benchmarks.placement.cases import cases
from benchmarks.placement.comparison import best_proposal
from benchmarks.placement.prepared_case import PreparedCase, prepare


def _trained(settings: TrainerSettings, dataset: TaskDataset, output: Path) -> Policy:
    folder = output / f"{settings.variant}-{settings.rounds}-{settings.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    for _ in PolicyTrainer(settings, folder).run(dataset):
        pass
    return Policy.load(folder / SHIPPED.name)


def _over_dp(prepared: PreparedCase, placement: Indices) -> float | None:
    split = split_of(prepared.task, placement)
    return split.step_seconds / prepared.dp.step_seconds if split.fits else None


def _judge(
    policy: Policy, prepared_cases: list[PreparedCase], seconds: float, seed: int
) -> tuple[float, float]:
    """The policy's results alone and after refinement. A placement that does not fit counts as dp's."""
    alone, refined = [], []
    for prepared in prepared_cases:
        alone.append(
            _over_dp(prepared, best_proposal(prepared.task, policy, np.random.default_rng(seed))) or 1
        )
        placement = best_placement(
            prepared.task, policy, [prepared.start], PacedBudget(seconds, Deadline()), seed
        )
        refined.append(_over_dp(prepared, placement) or 1)
    return geometric_mean(alone), geometric_mean(refined)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement.ablation", description=__doc__)
    parser.add_argument("folder", type=Path, help="of profiles, each saved as NAME.txt")
    parser.add_argument("--output", type=Path, required=True, help="keeps the trainings, and resumes them")
    parser.add_argument("--rounds", type=int, default=400, help="of each training")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=0.5, help="of counted work for each search")
    parser.add_argument("--graphs", nargs="+", default=[], metavar="NAME", help="by default, all")
    options = parser.parse_args()
    if min(options.seeds) < 0 or options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0, and --seeds at least 0")
    rows = {
        "Trained": (options.rounds, Variant.FULL),
        "Untrained": (0, Variant.FULL),
        "Without structural features": (options.rounds, Variant.NO_STRUCTURE),
        "An MLP for GraphSAGE": (options.rounds, Variant.MLP),
    }
    try:
        chosen, dataset = cases(options.folder, options.graphs), TaskDataset(traced_examples())
        policies = {
            name: [_trained(TrainerSettings(seed, *row), dataset, options.output) for seed in options.seeds]
            for name, row in rows.items()
        }
        prepared_cases = list(map(prepare, chosen))
    except UserError as error:
        sys.exit(f"error: {error}")
    print("Simulated step over dp's: geometric mean of the cases, then mean and range of the seeds.\n")
    print("| Policy | Alone | Refined |\n|---|---|---|")
    for name, own in policies.items():
        figures = [
            _judge(one, prepared_cases, options.seconds, seed)
            for one, seed in zip(own, options.seeds, strict=True)
        ]
        cells = (f"{mean(each):.3f} ({min(each):.3f}-{max(each):.3f})" for each in zip(*figures, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
