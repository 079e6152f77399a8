"""The placers' results as Markdown or JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean, median

DP = "dp"
_TIE = 1.002

SETS: dict[str, Callable[["Outcome"], bool]] = {
    "all": lambda outcome: True,
    "branched or mixed": lambda outcome: outcome.is_branched or outcome.is_mixed,
    "branched": lambda outcome: outcome.is_branched,
    "uniform": lambda outcome: not outcome.is_mixed,
    "mixed": lambda outcome: outcome.is_mixed,
    "4 devices": lambda outcome: outcome.devices == 4,
    "8 devices": lambda outcome: outcome.devices == 8,
}


@dataclass(frozen=True)
class Result:
    """One placer's result on one case."""

    step_seconds: float | None
    """None if the placement does not fit."""
    chunks: int | None
    search_seconds: float


@dataclass(frozen=True)
class Outcome:
    """Every placer's result on one case."""

    graph: str
    cluster: str
    devices: int
    is_mixed: bool
    is_branched: bool
    lower_bound_seconds: float
    results: dict[str, Result]

    def gap(self, placer: str) -> float | None:
        seconds = self.results[placer].step_seconds
        return seconds and seconds / self.lower_bound_seconds - 1


def timed_names(seconds: float) -> tuple[str, str]:
    return f"annealing {seconds:g} s", f"learned {seconds:g} s"


def ratios(outcomes: Sequence[Outcome], placer: str, rival: str) -> list[float]:
    """The placer's step over the rival's, where both fit."""
    pairs = ((one.results[placer].step_seconds, one.results[rival].step_seconds) for one in outcomes)
    return [own / other for own, other in pairs if own and other]


def as_json(outcomes: Sequence[Outcome]) -> str:
    documents = [asdict(outcome) for outcome in outcomes]
    for outcome, document in zip(outcomes, documents, strict=True):
        for placer, result in document["results"].items():
            result["gap"] = outcome.gap(placer)
    return json.dumps(documents, indent=1)


def as_markdown(outcomes: Sequence[Outcome], limits: Sequence[float], verbose: bool) -> str:
    placers = list(outcomes[0].results)
    sets = {name: members for name, holds in SETS.items() if (members := list(filter(holds, outcomes)))}
    cases = [
        [
            outcome.graph + " (branched)" * outcome.is_branched,
            outcome.cluster,
            f"{1000 * outcome.lower_bound_seconds:.0f}",
            *(_cell(outcome, placer, verbose) for placer in placers),
        ]
        for outcome in outcomes
    ]
    means = [
        [
            placer,
            *(_mean(ratios(members, placer, DP)) for members in sets.values()),
            *_usual(outcomes, placer),
        ]
        for placer in placers
    ]
    duels = [[f"{limit:g} s", *(_duel(members, limit) for members in sets.values())] for limit in limits]
    names = [f"{name} ({len(members)})" for name, members in sets.items()]
    details = "gap to the bound, search time, chunks" if verbose else "gap to the bound"
    sections = (
        f"Simulated step in ms ({details}):",
        _table(["Graph", "Cluster", "Bound", *placers], cases),
        "Step over dp's, geometric mean of the cases that fit:",
        _table(["Placer", *names, "Median gap", "Median search", "Does not fit"], means),
        f"Step of learned over annealing's, geometric mean (wins/ties within {_TIE - 1:.1%}/losses):",
        _table(["Search time", *names], duels),
    )
    return "\n\n".join(sections)


def _cell(outcome: Outcome, placer: str, verbose: bool) -> str:
    result = outcome.results[placer]
    if result.step_seconds is None:
        return "does not fit"
    details = f", {result.search_seconds:.2f} s, {result.chunks}" * verbose
    return f"{1000 * result.step_seconds:.0f} ({outcome.gap(placer):.0%}{details})"


def _usual(outcomes: Sequence[Outcome], placer: str) -> list[str]:
    gaps = [gap for outcome in outcomes if (gap := outcome.gap(placer)) is not None]
    seconds = median(outcome.results[placer].search_seconds for outcome in outcomes)
    return [f"{median(gaps):.0%}" if gaps else "none", f"{seconds:.2f} s", str(len(outcomes) - len(gaps))]


def _duel(outcomes: Sequence[Outcome], limit: float) -> str:
    annealing, learned = timed_names(limit)
    each = ratios(outcomes, learned, annealing)
    wins, losses = sum(ratio < 1 / _TIE for ratio in each), sum(ratio > _TIE for ratio in each)
    return f"{_mean(each)} ({wins}/{len(each) - wins - losses}/{losses})"


def _mean(each: list[float]) -> str:
    return f"{geometric_mean(each):.3f}" if each else "none"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
