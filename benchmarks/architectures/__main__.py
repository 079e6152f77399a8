"""python -m benchmarks.architectures [--only NAMES] [--results DIR] [--limit SECONDS]"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from autostage.runtime.launcher import launcher
from benchmarks.architectures import trial
from benchmarks.architectures.trial import Outcome

_FORMAT = 1
_FAILURES = ("wrong", "crashed", "timed out")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=trial.__doc__)
    parser.add_argument("--only", help="names such as causal/llama, bert or image, with commas between them")
    parser.add_argument(
        "--results", type=Path, help="a folder that keeps each outcome, for a later run to reuse"
    )
    parser.add_argument("--again", action="store_true", help="repeat those kept that are not exact and split")
    parser.add_argument("--limit", type=int, default=180, help="seconds for each architecture (default: 180)")
    options = parser.parse_args(arguments)
    trial.start()
    version, names = launcher.call("benchmarks.architectures.jobs:architectures")
    if options.only:
        chosen = {word: [n for n in names if word in (n, *n.split("/"))] for word in options.only.split(",")}
        if unknown := [word for word, found in chosen.items() if not found]:
            parser.error(f"transformers {version} has no architecture {', '.join(unknown)}")
        names = sorted({name for found in chosen.values() for name in found})
    outcomes = []
    for index, name in enumerate(names, 1):
        file = options.results and options.results / version / f"{name}.json"
        outcome = _kept(file) if file else None
        if outcome is None or (options.again and not (outcome.verdict == "exact" and outcome.is_split)):
            outcome = trial.attempt(name, options.limit)
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps({"version": _FORMAT, "outcome": asdict(outcome)}))
        print(f"{index}/{len(names)} {_line(outcome)}", file=sys.stderr, flush=True)
        outcomes.append(outcome)
    print(report(version, outcomes))
    return int(any(outcome.verdict in _FAILURES for outcome in outcomes))


def report(version: str, outcomes: list[Outcome]) -> str:
    tried = [outcome for outcome in outcomes if outcome.verdict != "not shrunk"]
    split = sum(outcome.is_split for outcome in tried)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(o.verdict for o in tried).items())
    lines = [
        f"transformers {version}: {len(tried)} of {len(outcomes)} architectures can be shrunk: "
        f"{verdicts or 'none'}.",
        f"{split} of them ({split / max(len(tried), 1):.0%}) trained on two stages.",
    ]
    sections = {
        "Exceptions": [outcome for outcome in tried if outcome.verdict != "exact" or not outcome.is_split],
        "Not shrunk": [outcome for outcome in outcomes if outcome.verdict == "not shrunk"],
    }
    for title, listed in sections.items():
        lines += ["", f"{title}:", *(f"  {_line(outcome)}" for outcome in listed)] if listed else []
    return "\n".join(lines)


def _line(outcome: Outcome) -> str:
    how = (
        "" if outcome.error is None else f" ({outcome.error:.1e}), {'split' if outcome.is_split else 'whole'}"
    )
    return f"{outcome.name}: {outcome.verdict}{how}{': ' if outcome.cause else ''}{outcome.cause}"


def _kept(file: Path) -> Outcome | None:
    """None also for one that a killed run left unfinished."""
    try:
        document = json.loads(file.read_text())
        return Outcome(**document["outcome"]) if document["version"] == _FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


if __name__ == "__main__":
    sys.exit(main())
