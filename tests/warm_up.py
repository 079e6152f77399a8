"""Compiles the bytecode, the planner's loops and the stand-in before the tests.

Pods see the environment read-only, so each would compile whatever is missing here again.
"""

import autostage.cli.main
import autostage.operator.__main__
import autostage.operator.planning.worker
import autostage.runtime.pod
import autostage.runtime.worker.tasks  # noqa: F401
import tests.runtime.preloaded  # noqa: F401
from autostage.placement import jit, plan
from tests.placement.builders import gpus, job, towers
from tests.stand_in import build, device  # noqa: F401

jit._INTERPRETED_STEPS = 0
plan(towers(), gpus(2), job(2, placer="learned"), time_limit_seconds=600)
build.guard_library()
build.device_library()
