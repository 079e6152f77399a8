"""Evaluates a job's CEL rules with cel-python, for a spec that no API server has seen.

Loading the library and parsing the rules takes about 0.3 s, and each spec 20 ms. So it is loaded at first
use, and never in the operator or a pod, whose jobs the API server has already validated.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.api.resources.rules import JOB_RULES, Rule

if TYPE_CHECKING:
    from celpy import Runner


def check_spec(spec: JobSpec) -> None:
    """Refuses what the API server would refuse, in the same words."""
    for message in broken_rules(spec).values():
        raise UserError(message)


def broken_rules(spec: JobSpec) -> dict[Rule, str]:
    """Returns each rule that the spec breaks, with its message."""
    from celpy import json_to_cel

    # The CRD gives these two no schema, so the API server's rules cannot read them either.
    job = json_to_cel({"spec": spec.model_dump(exclude_none=True, exclude={"params", "template"})})
    broken = {}
    for rule in JOB_RULES:
        section: Any = job
        for name in rule.path:
            section = section[name] if section is not None and name in section else None
        if section is not None and not _evaluate(rule.cel, section):
            broken[rule] = rule.message % tuple(_evaluate(value, section) for value in rule.values)
    return broken


def _evaluate(expression: str, section: Any) -> Any:
    return _compile(expression).evaluate({"self": section})


@cache
def _compile(expression: str) -> "Runner":
    from celpy import Environment

    environment = Environment()
    return environment.program(environment.compile(expression))
