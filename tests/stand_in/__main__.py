"""`python -m tests.stand_in ARGS...` is `autostage ARGS...` on a machine with eight stand-in GPUs."""

import os
import sys

from tests.stand_in.build import NoStandIn
from tests.stand_in.launch import environment

try:
    variables = os.environ | environment()
except NoStandIn as error:
    sys.exit(f"error: {error}")
# -P keeps the working directory off the path, as the autostage command does.
os.execve(sys.executable, [sys.executable, "-P", "-m", "autostage.cli", *sys.argv[1:]], variables)
