"""`python -m tests.stand_in ARGS...` is `autostage ARGS...` on a machine with eight stand-in GPUs."""

import json
import os
import sys

from autostage.sandbox.node.gpus import DRIVER_VARIABLE
from tests.stand_in.build import NoStandIn
from tests.stand_in.launch import environment

try:
    variables = environment()
except NoStandIn as error:
    sys.exit(f"error: {error}")
variables = os.environ | variables | {DRIVER_VARIABLE: json.dumps(variables)}
# -P keeps the working directory off the path, as the autostage command does.
os.execve(sys.executable, [sys.executable, "-P", "-m", "autostage.cli", *sys.argv[1:]], variables)
