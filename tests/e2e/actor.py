"""As `sitecustomize.py`, this plays a job's pods before Python gets to the runtime, so they start at once.

Each stage waits for a file named after its attempt. Then stage 0 loses its peer, and only later does stage 1
show why.
"""

import json
import os
import socket
import time
from pathlib import Path


def say(text):
    print(text, flush=True)


def fail(reason, message):
    Path("/dev/termination-log").write_text(json.dumps({"version": 1, "reason": reason, "message": message}))
    say(message)
    os._exit(1)


if "-trace" in socket.gethostname():
    say("tracing")
    if os.environ.get("BROKEN"):
        fail("InvalidEntrypoint", "no module named trian")
    time.sleep(600)

attempt, stage = socket.gethostname().split("-")[-2:]
for number in range(3):
    say(f"line {number}")
    time.sleep(0.05)
say("10%\r100% \x1b[31mred\x1b[0m [/bold] \x1b]0;title\x07")
while not Path("/output", attempt).exists():
    time.sleep(0.05)
if stage == "stage0":
    fail("PeerLost", "lost stage 1")
time.sleep(0.5)
fail("UserCodeError", "sample [/red] 7 is \x1b[2Jcorrupt")
