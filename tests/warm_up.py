"""Compiles the bytecode and the planner's loops before the tests.

Pods see the environment read-only, so each would compile whatever is missing here again.
"""

import autostage.cli.main
import autostage.operator.__main__
import autostage.operator.admission.worker
import autostage.runtime.pod
import autostage.runtime.process.tasks  # noqa: F401
import tests.runtime.preloaded  # noqa: F401
from autostage.placement import compiled, plan
from tests.placement.builders import gpus, job, towers

compiled._INTERPRETED_STEPS = 0
plan(towers(), gpus(2), job(2, placer="learned"), time_limit_seconds=600)
