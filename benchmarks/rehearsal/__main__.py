"""Rehearses the planner's first choice for each model, and exits with 1 if a prediction misses."""

import argparse
import sys

from benchmarks.rehearsal.jobs import ENTRIES, case_of
from benchmarks.rehearsal.verdict import host_bytes, in_words, misses
from tests.stand_in.rehearsal import Rehearsal, rehearse

_GIB = 2**30
_COLUMNS = (
    *("Model", "Plan", "Stage", "Predicted GiB", "Live GiB", "Above"),
    *("Pod's host GiB (requested)", "Sent GiB (planned)", "PFLOP", "Misses"),
)


def _rows(name: str, rehearsal: Rehearsal) -> list[list[str]]:
    plan, rows = rehearsal.plan, []
    for rank in rehearsal.ranks:
        stage, (taken, requested) = plan.stages[rank.stage], host_bytes(rehearsal, rank.stage)
        rows.append(
            [
                *(("", "") if rows else (f"{name} on {plan.devices}", in_words(plan))),
                f"{rank.stage}{', recomputes' * stage.recompute}",
                f"{stage.peak_memory_bytes / _GIB:.1f}",
                f"{rank.peak_bytes / _GIB:.1f}",
                f"{stage.peak_memory_bytes / rank.peak_bytes - 1:+.1%}",
                f"{taken / _GIB:.1f} ({requested / _GIB:.1f})",
                f"{rank.sent_bytes / _GIB:.1f} ({stage.sent_bytes / _GIB:.1f})",
                f"{rank.flops / 1e15:.2f}",
                ", ".join(misses(rehearsal, rank)),
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--every-microbatch", action="store_true", help="also those after the peak")
    options, missed = parser.parse_args(), False
    print("| " + " | ".join(_COLUMNS) + " |\n" + "|---" * len(_COLUMNS) + "|")
    for name in options.models:
        case = case_of(*ENTRIES[name])
        case.shorten = not options.every_microbatch
        # A process for each, so that one model's trace does not count as the next one's host memory.
        (rehearsal,) = rehearse([case])
        for row in _rows(name, rehearsal):
            print("| " + " | ".join(row) + " |", flush=True)
            missed |= bool(row[-1])
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
