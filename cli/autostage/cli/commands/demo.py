"""`autostage demo`: the whole path, from `helm install` to a trained model, on this machine."""

import itertools
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.cli.commands.sandbox import show_progress

if TYPE_CHECKING:
    from autostage.sandbox.layout import Sandbox

_JOB = "demo"
_CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "runs"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
}
_STALL_SECONDS = 300


def demo() -> None:
    """Train a small GPT on two stage pods of a throwaway cluster, and keep the model in ./runs."""
    from autostage.sandbox.binaries import Unavailable
    from autostage.sandbox.lifecycle import running

    show_progress()
    output = _new_output_folder(Path("runs"))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as cleanup:
        cleanup.callback(_remove_if_empty, output)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="autostage-demo-"))
        try:
            sandbox = cleanup.enter_context(running(Path(folder)))
        except Unavailable as error:
            _say(f"No cluster can run here: {error}\nThe same job runs without Kubernetes instead.")
            _train_locally(output)
        else:
            _submit(sandbox)
            _follow(sandbox)
            _kubectl(sandbox, "get", "autoparalleljobs")
            _kubectl(sandbox, "get", "pods", "--output=wide")
            shutil.copytree(sandbox.volumes / "default" / "runs" / _JOB, output, dirs_exist_ok=True)
            _say("\nStopping the cluster")
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (row for row in rows if "loss" in row)
    typer.echo(f"The loss went from {first['loss']:.3f} to {last['loss']:.3f} in {last['step']} steps.")
    typer.echo(f"The model is in {output / 'model'}")


def _say(text: str) -> None:
    typer.echo(text, err=True)


def _new_output_folder(parent: Path) -> Path:
    """Creates `demo`, or else `demo-2` and so on, so that nothing existing is overwritten."""
    try:
        parent.mkdir(exist_ok=True)
        for number in itertools.count(1):
            folder = parent / (_JOB if number == 1 else f"{_JOB}-{number}")
            if not folder.exists() and not folder.is_symlink():
                break
        folder.mkdir()
    except OSError as error:
        raise UserError(
            f"the model cannot be kept in ./{parent}: {error}; run the demo in another folder"
        ) from error
    return folder


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _train_locally(output: Path) -> None:
    arguments = ["run", str(bundled("manifests/demo/job.yaml")), "--output", str(output)]
    _say(f"\n$ autostage {shlex.join(arguments)}")
    with subprocess.Popen([sys.executable, "-P", "-m", "autostage.cli", *arguments]) as process:
        try:
            process.wait()
        finally:
            process.terminate()
    if process.returncode:
        raise typer.Exit(1)


def _kubectl(sandbox: "Sandbox", *args: str, stdin: str = "") -> None:
    _say(f"\n$ kubectl {shlex.join(args)}")
    _say(sandbox.run("kubectl", *args, stdin=stdin).rstrip())


def _get(sandbox: "Sandbox", *what: str) -> dict[str, Any]:
    return json.loads(sandbox.run("kubectl", "get", *what, "--output=json"))


def _submit(sandbox: "Sandbox") -> None:
    source = bundled("manifests/demo")
    code = [path for path in sorted(source.iterdir()) if path.is_file() and path.suffix != ".yaml"]
    _kubectl(sandbox, "create", "configmap", "demo-code", *(f"--from-file={path}" for path in code))
    _kubectl(sandbox, "apply", "-f", "-", stdin=json.dumps(_CLAIM))
    _kubectl(sandbox, "apply", "-f", str(source / "job.yaml"))


def _follow(sandbox: "Sandbox") -> None:
    """Show each phase, the plan and the loss as the job's status reports them, until it succeeds."""
    from autostage.api.resources.status import JobStatus

    _say("")
    shown = JobStatus()
    deadline = time.monotonic() + _STALL_SECONDS
    while not shown.finished:
        status = JobStatus.model_validate(_get(sandbox, "autoparalleljob", _JOB).get("status", {}))
        if status.phase == "Failed":
            raise UserError(f"the demo job failed: {status.message}")
        if status.plan and not shown.plan:
            _show_plan(sandbox, status.plan.config_map)
        if status.progress and status.progress != shown.progress:
            typer.echo(f"step {status.progress.step:>4}  loss {status.progress.loss:.3f}")
            deadline = time.monotonic() + _STALL_SECONDS
        if status.phase != shown.phase:
            _say(f"{status.phase}: {status.message}" if status.message else f"{status.phase}")
        if time.monotonic() > deadline:
            raise UserError(f"the demo job has made no progress in {_STALL_SECONDS} s: {status.message}")
        shown = status
        time.sleep(0 if status.finished else 1)


def _show_plan(sandbox: "Sandbox", config_map: str) -> None:
    from autostage.api.documents.assignment import Assignment
    from autostage.cli.terminal.plan_table import print_plan

    (text,) = _get(sandbox, "configmap", config_map)["data"].values()
    plan = Assignment.from_json(text).plan
    assert plan
    typer.echo()
    print_plan(plan, Console())
    typer.echo()
