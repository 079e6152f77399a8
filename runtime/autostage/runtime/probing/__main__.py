"""The command of a probe's pods. The first prints the `ProbeResult` on stdout, as one line."""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

from autostage.api.documents.assignment import POD_IP_VARIABLE
from autostage.api.documents.reports import MAX_MESSAGE_LENGTH, TERMINATION_LOG, Failure
from autostage.api.errors import UserError
from autostage.api.probe import ProbeAssignment
from autostage.runtime.host.interfaces import use_interface_of
from autostage.runtime.probing.launch import probe_pod, warm_up


def _read(path: Path, pod: int) -> ProbeAssignment:
    try:
        assignment = ProbeAssignment.from_json(path.read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} does not hold a ProbeAssignment: {error}", "InvalidFile") from None
    if not 0 <= pod < len(assignment.pods):
        raise UserError(f"--pod {pod} is not in {path}; use 0 to {len(assignment.pods) - 1}")
    return assignment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assignment", type=Path)
    parser.add_argument("--pod", type=int, default=0, help="index into the assignment's pods")
    arguments = parser.parse_args()
    try:
        assignment = _read(arguments.assignment, arguments.pod)
        use_interface_of(os.environ.get(POD_IP_VARIABLE, ""))
        warm_up()
        address = os.environ.get(POD_IP_VARIABLE, "127.0.0.1")
        result = probe_pod(assignment, arguments.pod, address, lambda text: print(text, file=sys.stderr))
    except UserError as error:
        print(f"{error.details}error: {error}", file=sys.stderr)
        failure = Failure(reason=error.reason, message=error.message[:MAX_MESSAGE_LENGTH])
        with suppress(OSError), Path(TERMINATION_LOG).open("r+") as log:
            log.write(failure.model_dump_json())
        return 1
    if result:
        print(result.model_dump_json())
    return 0


if __name__ == "__main__":
    sys.exit(main())
