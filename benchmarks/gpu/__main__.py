"""Runs the GPU tests, then compares Autostage with its plan, with a hand-written loop and with itself."""

import argparse
import os
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = {
    **{name: name for name in ("torch", "numba", "numpy", "psutil", "pydantic", "safetensors", "scipy")},
    **{name: name for name in ("pytest", "rich", "transformers", "typer")},
    "pynvml": "nvidia-ml-py",
    "yaml": "pyyaml",
}
"""By the name of their module."""
_TESTS_SHARE = 0.5
_ENDING_SECONDS = 15
_TOGETHER = (["llama"], ["vit", "resnet"])
"""The Llama needs most of a small card, and has no room for the contexts of the others."""
_TECHNIQUES = "techniques"
_KERNELS_SHARE = 0.25


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make test-gpu GPU_ARGS=", description=__doc__)
    models = [name for group in _TOGETHER for name in group] + [_TECHNIQUES]
    parser.add_argument("--output", type=Path, default=Path("runs/test-gpu"), help="for the report and logs")
    parser.add_argument("--minutes", type=float, help="the time limit; 12 on one card, and 20 on more")
    parser.add_argument("--models", nargs="*", choices=models, default=models)
    parser.add_argument("--tests", nargs="+", default=[], help="files or tests to run, instead of all")
    parser.add_argument("--stand-in", action="store_true", help="use stand-in GPUs and small models")
    return parser.parse_args()


def main() -> int | str:
    began, arguments = time.monotonic(), _arguments()
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        return f"error: packages are missing; run {sys.executable} -m pip install {' '.join(missing)}"
    from autostage.api.errors import UserError
    from benchmarks.gpu import cases, comparison, gpu_tests, machine, techniques
    from benchmarks.gpu.report import Report
    from tests.stand_in import build, launch

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are ended too
    folder = arguments.output.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        environment = os.environ | (launch.environment() if arguments.stand_in else {})
        report = Report(found := machine.inspect(environment))
    except (UserError, OSError, build.NoStandIn) as error:
        return f"error: {error}"
    deadline = began + 60 * (arguments.minutes or (12 if found.cards == 1 else 20)) - _ENDING_SECONDS

    def done() -> None:
        report.seconds = time.monotonic() - began
        report.write(folder)

    print(f"Running the GPU tests. The logs are in {folder}.", file=sys.stderr)
    seconds = _TESTS_SHARE * (deadline - time.monotonic())
    report.tests = gpu_tests.run(arguments.tests, folder, seconds, os.environ, parallel=found.cards == 1)
    done()
    sizes = cases.FULL_SIZE if found.cuda else cases.SMALL
    groups = [{name: sizes[name] for name in group if name in arguments.models} for group in _TOGETHER]
    groups = [group for group in groups if group]
    has_techniques = _TECHNIQUES in arguments.models
    for index, group in enumerate(groups):
        print(f"Comparing on {' and '.join(group)}.", file=sys.stderr)
        seconds = (deadline - time.monotonic()) / (len(groups) + has_techniques - index)
        report.runs += comparison.compare(group, found, folder, seconds, environment)
        done()
    if has_techniques:
        print("Comparing the techniques.", file=sys.stderr)
        report.kernels = comparison.time_kernels(
            folder, _KERNELS_SHARE * (deadline - time.monotonic()), environment
        )
        case, seconds = techniques.FULL_SIZE if found.cuda else techniques.SMALL, deadline - time.monotonic()
        report.techniques = comparison.compare_techniques(case, found, folder, seconds, environment)
        done()
    print(report.markdown())
    return 1 if report.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("stopped")
