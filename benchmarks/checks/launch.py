"""`autostage`, with `instruments` loaded into the server that the tracer and the ranks are forked from."""

from collections.abc import Sequence

from autostage.cli.main import main
from autostage.runtime.launcher import launcher

_warm_up = launcher.warm_up


def _with_instruments(extra_modules: Sequence[str] = (), for_jobs: bool = True) -> None:
    _warm_up([*extra_modules, "benchmarks.checks.instruments"], for_jobs)


if __name__ == "__main__":
    launcher.warm_up = _with_instruments
    main()
