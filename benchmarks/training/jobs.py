"""Starts Autostage on one of the benchmark's models, as a user would."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.training.models import CASES
from benchmarks.training.turns import RANKS


def start_autostage(
    model: str,
    pins: Mapping[str, object],
    address: str,
    compiled: bool = False,
    output: Path | None = None,
    environment: Mapping[str, str] | None = None,
    groups: int | None = None,
    fused: bool | None = None,
) -> Callable[[], None]:
    """Returns what ends the run. With `groups`, BatchNorm sees that many parts of the batch, one by one."""
    size = CASES[model].batch_size
    training = {"steps": 10**6, "globalBatchSize": size, "shuffle": False, "compile": compiled}
    spec = {
        "entrypoint": "benchmarks.training.models:job",
        "params": {"name": model, "referee": address},
        "training": training | {"microBatchSize": groups and size // groups, "fuse": fused},
        "devices": {"type": "cpu", "min": RANKS, "max": RANKS},
        "parallelism": pins,
    }
    header = {"apiVersion": "autostage.dev/v1alpha1", "kind": "AutoParallelJob", "metadata": {"name": model}}
    Path(f"{address}.yaml").write_text(json.dumps({**header, "spec": spec}))
    command = [sys.executable, "-m", "autostage.cli", "run", f"{address}.yaml", "--output"]
    # A run that shares its output folder must not find measured times there, which the first had to take.
    command += [str(output), "--no-measure"] if output else [f"{address}.run"]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env={**os.environ, **(environment or {})}
    ).kill
