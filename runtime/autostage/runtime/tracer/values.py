"""Says at the trace which of the loss's named values will not be logged, and checks `training.keepBest`."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from autostage.api.errors import UserError
from autostage.runtime.capture.program import Program
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.division.values.from_tape import find_rules

_NOT_FROM_PARTS = "on a few samples, the parts of a batch did not give its value"
_MAX_NOTES = 8


def notes_of_programs(
    experiment: DivisionExperiment, program: Program, evaluation: Program | None
) -> list[str]:
    """Returns the plan's notes on a traced loss's values."""
    notes = _notes(program.values.left_out, "a step's log where the batch is divided")
    if evaluation:
        _check_best_metric(experiment, evaluation.values.left_out, evaluation.values.formulas)
        notes += _notes(evaluation.values.left_out, "evaluations")
    return notes


def notes_without_graph(experiment: DivisionExperiment, evaluation: BatchLayout | None) -> list[str]:
    """Returns the same for a model without a graph, whose passes may give values that these did not."""
    left_out = _left_out(experiment)
    in_groups = experiment.spec.training.micro_batch_size
    notes = [] if in_groups else _notes(left_out, "a step's log where the batch is divided")
    if evaluation:
        left_out = _left_out(replace(experiment, layout=evaluation, trains=False))
        _check_best_metric(experiment, left_out, None)
        notes += _notes(left_out, "evaluations")
    return notes


def _left_out(experiment: DivisionExperiment) -> dict[str, str]:
    return {name: _NOT_FROM_PARTS for name, rules in find_rules(experiment).items() if not rules}


def _notes(left_out: Mapping[str, str], place: str) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason if len(by_reason) < _MAX_NOTES else "of like causes", []).append(name)
    return [
        f"Left out of {place}: {', '.join(names):.1200}, because {reason:.500}. "
        "Training.compute_metrics can compute any value on the whole evaluation set."
        for reason, names in by_reason.items()
    ]


def _check_best_metric(
    experiment: DivisionExperiment, left_out: Mapping[str, str], given: Collection[str] | None
) -> None:
    """`given` has all values that an evaluation may give, or is None if they are not known."""
    rule = experiment.spec.training.keep_best
    if rule is None or experiment.training.compute_metrics:
        return
    wanted, names = _logged_name(rule.metric), sorted(map(_logged_name, {"loss", *(given or ())}))
    if wanted in names:
        return
    for name, reason in left_out.items():
        if _logged_name(name) == wanted:
            raise UserError(
                f"training.keepBest.metric is {rule.metric!r}, which evaluations leave out because {reason}; "
                "compute it in Training.compute_metrics",
                "InvalidEntrypoint",
            )
    if given is not None:
        raise UserError(
            f"training.keepBest.metric is {rule.metric!r}, and the evaluation has only {', '.join(names)}; "
            "name one of those, or return it from the loss",
            "InvalidEntrypoint",
        )


def _logged_name(name: str) -> str:
    return name if name.startswith("eval_") else f"eval_{name}"
