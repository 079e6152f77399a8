"""The suite's outcomes as Markdown."""

from statistics import geometric_mean, median

from benchmarks.suite.clusters import CLUSTERS
from benchmarks.suite.comparison import Outcome

_TIE = 1 - 1e-6
"""A ratio above this counts as a tie, so that rounding alone is not reported as a loss."""
_SIMPLER = 1 / 1.02
"""The planner gives up this much for a plan with fewer techniques."""


def report(outcomes: list[Outcome], verbose: bool = False) -> str:
    compared = [outcome for outcome in outcomes if outcome.baselines]
    lines = [
        "Best baseline's step over the plan's, simulated:",
        "",
        *_ratios(outcomes),
        "",
        *_summary(compared),
    ]
    lost = [outcome for outcome in compared if outcome.ratio < _SIMPLER]
    near = [outcome for outcome in compared if _SIMPLER <= outcome.ratio < _TIE]
    unopposed = [outcome for outcome in outcomes if not outcome.baselines]
    sections = {
        "The plan is slower": lost,
        "The plan is slower by under 2%": near,
        "No baseline fits": unopposed,
    }
    if verbose:
        sections["The plan is as fast or faster"] = [outcome for outcome in compared if outcome.ratio >= _TIE]
    for title, pairs in sections.items():
        lines += ["", f"{title} in {len(pairs)} of {len(outcomes)} pairs."]
        lines += [line for outcome in pairs for line in _setups(outcome)]
    return "\n".join(lines)


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _ratios(outcomes: list[Outcome]) -> list[str]:
    rows: dict[str, list[str]] = {}
    for outcome in outcomes:
        unopposed = "plan only" if outcome.step_seconds else "none fits"
        rows.setdefault(outcome.cluster, []).append(
            f"{outcome.ratio:.2f}" if outcome.baselines else unopposed
        )
    models = dict.fromkeys(outcome.model for outcome in outcomes)
    return _table(["Cluster", *models], [[cluster, *cells] for cluster, cells in rows.items()])


def _summary(compared: list[Outcome]) -> list[str]:
    kinds = dict.fromkeys(cluster.kind for cluster in CLUSTERS.values())
    groups = {kind: {kind} for kind in kinds}
    groups |= {"mixed and fragmented": {"mixed", "fragmented"}, "all": set(kinds)}
    rows = []
    for name, members in groups.items():
        pairs = [outcome for outcome in compared if CLUSTERS[outcome.cluster].kind in members]
        planned = [outcome for outcome in pairs if outcome.step_seconds]
        if not planned:
            continue
        gaps = [
            o.step_seconds / o.lower_bound_seconds - 1
            for o in planned
            if o.step_seconds and o.lower_bound_seconds
        ]
        by_seed = [geometric_mean(seed) for seed in zip(*(o.perturbed_ratios for o in planned), strict=True)]
        draws = [ratio for outcome in planned for ratio in outcome.perturbed_ratios]
        rows.append(
            [
                name,
                str(len(pairs)),
                str(sum(outcome.ratio < _TIE for outcome in pairs)),
                f"{geometric_mean(outcome.ratio for outcome in planned):.3f}",
                f"{median(gaps):.0%}" if gaps else "none",
                f"{geometric_mean(by_seed):.3f} ({min(by_seed):.2f} to {max(by_seed):.2f})",
                f"{sum(ratio < _TIE for ratio in draws)} of {len(draws)}",
                f"{min(draws):.2f}",
            ]
        )
    header = ["Clusters", "Pairs", "Slower", "Geometric mean", "Median over bound"]
    return _table([*header, "Perturbed mean (seeds' range)", "Perturbed: slower", "Perturbed: worst"], rows)


def _setups(outcome: Outcome) -> list[str]:
    seconds = f"{outcome.step_seconds:.4f} s, " if outcome.step_seconds else ""
    lines = [f"- {outcome.model} on {outcome.cluster}", f"  - plan: {seconds}{outcome.plan}"]
    if outcome.baselines:
        best = outcome.baselines[outcome.best_family]
        lines.append(f"  - {outcome.best_family}: {best.step_seconds:.4f} s, {best.setup}")
    return lines
