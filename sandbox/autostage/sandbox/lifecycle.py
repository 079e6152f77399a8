"""Starts and stops a sandbox."""

import fcntl
import json
import logging
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from autostage.api.errors import UserError
from autostage.sandbox.addons.chart import ensure_operator
from autostage.sandbox.addons.prometheus import ensure_prometheus
from autostage.sandbox.binaries import Unavailable, find_binaries, find_prometheus
from autostage.sandbox.folders import remove_tree
from autostage.sandbox.layout import Sandbox, is_ours
from autostage.sandbox.node.gpus import GpuDriver

logger = logging.getLogger(__name__)

DETACH = b"detach"
_START_SECONDS = 180
_STOP_SECONDS = 20


def up(folder: Path, chart: bool = True, prometheus: bool = False) -> Sandbox:
    """Starts a sandbox that runs until `down`. One that already runs only gets its missing add-ons."""
    sandbox = Sandbox.at(folder)
    with _locked(sandbox):
        if _supervisor(sandbox):
            logger.info("The sandbox in %s is already running", sandbox.root)
            _install_addons(sandbox, chart, prometheus)
            return sandbox
        process = _start(sandbox, chart, prometheus)
        assert process.stdin
        process.stdin.write(DETACH)
        process.stdin.close()
    return sandbox


@contextmanager
def running(folder: Path, chart: bool = True) -> Iterator[Sandbox]:
    """Runs a sandbox until the block ends, or this process does, however that happens."""
    sandbox = Sandbox.at(folder)
    with _locked(sandbox):
        if _supervisor(sandbox):
            raise UserError(f"a sandbox already runs in {sandbox.root}; use another folder")
        process = _start(sandbox, chart)
    try:
        yield sandbox
    finally:
        _end(sandbox, process)


def down(folder: Path) -> bool:
    """Stops the sandbox and removes all but its claims' files. Returns False if none was running."""
    sandbox = Sandbox.at(folder)
    if not os.path.isdir(sandbox.private):  # noqa: PTH112 - Path.is_dir raises on a folder we may not enter
        return False
    with _locked(sandbox):
        stopped = _stop(sandbox)
        remove_tree(sandbox.private)
    return stopped


def remove_state(sandbox: Sandbox) -> None:
    remove_tree(sandbox.state)
    for path in filter(is_ours, sandbox.public_files):
        path.unlink()
    with suppress(OSError):
        sandbox.bin.rmdir()


@contextmanager
def _locked(sandbox: Sandbox) -> Iterator[None]:
    if os.pathsep in str(sandbox.root):
        raise UserError(
            f"{sandbox.root} has a '{os.pathsep}', which PATH and KUBECONFIG cannot hold; rename it"
        )
    try:
        sandbox.root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(sandbox.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(f"cannot keep a sandbox in {sandbox.root}: {error}; choose another folder") from error


def _start(sandbox: Sandbox, chart: bool, prometheus: bool = False) -> "subprocess.Popen[bytes]":
    for path in sandbox.public_files:
        if os.path.lexists(path) and not is_ours(path):
            raise UserError(
                f"{path} exists and the sandbox did not write it; move it, or choose another folder"
            )
    GpuDriver.default()  # Reports a malformed driver once, and not in each pod.
    binaries = find_binaries()
    if prometheus:
        find_prometheus()  # Reports that it is missing before anything starts.
    logger.info("Starting the control plane")
    remove_state(sandbox)
    remove_tree(sandbox.private)
    sandbox.private.mkdir(0o700)
    sandbox.state.mkdir()
    sandbox.logs.mkdir()
    programs = json.dumps({name: str(path) for name, path in binaries.items()})
    with (sandbox.logs / "supervisor.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "autostage.sandbox.supervisor", sandbox.root, programs],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    try:
        for name in ("kubectl", "helm"):
            sandbox.write_client(name, binaries[name])
        _await_ready(sandbox, process)
        _install_addons(sandbox, chart, prometheus)
    except BaseException:
        _end(sandbox, process)
        raise
    return process


def _install_addons(sandbox: Sandbox, chart: bool, prometheus: bool) -> None:
    if chart:
        ensure_operator(sandbox)
    if prometheus:
        ensure_prometheus(sandbox)


def _await_ready(sandbox: Sandbox, process: "subprocess.Popen[bytes]") -> None:
    assert process.stdout
    if not select.select([process.stdout], [], [], _START_SECONDS)[0]:
        problem = f"it was not ready after {_START_SECONDS} s; see the logs in {sandbox.logs}"
    elif line := process.stdout.readline():
        problem = json.loads(line)["error"]
    else:
        problem = f"its supervisor exited; see the logs in {sandbox.logs}"
    if problem:
        raise Unavailable(f"the sandbox did not start: {problem}")


def _end(sandbox: Sandbox, process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    if not _supervisor(sandbox):
        remove_state(sandbox)


def _supervisor(sandbox: Sandbox) -> psutil.Process | None:
    try:
        with sandbox.pid_file.open() as file:
            # Looked up before the lock is tried, so a held lock proves that this is the same process.
            process = psutil.Process(int(file.read()))
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return process
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        pass
    return None


def _stop(sandbox: Sandbox) -> bool:
    if supervisor := _supervisor(sandbox):
        with suppress(psutil.NoSuchProcess):
            family = [supervisor, *supervisor.children(recursive=True)]
            supervisor.terminate()
            if not _await_exit(family):
                supervisor.kill()
                _await_exit(family)
    remove_state(sandbox)
    return supervisor is not None


def _await_exit(processes: list[psutil.Process]) -> bool:
    """Returns whether all ended in time. Unlike psutil's wait, it needs no init that reaps orphans."""
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
    return True
