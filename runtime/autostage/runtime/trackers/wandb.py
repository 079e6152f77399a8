"""Weights & Biases, offline unless the environment has a key or names a mode."""

import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autostage.runtime.trackers.interface import NoDestination, StepValues, Tracker, TrackerSetup

_CREDENTIALS = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_ONLY_WHAT_IS_LOGGED: dict[str, Any] = {
    **dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git"), True),
    **dict.fromkeys(("save_code", "x_save_requirements", "symlink", "use_dot_wandb"), False),
    "console": "off",
    "silent": True,
}
"""W&B would otherwise describe the process that feeds it, and look for a cloud's metadata service."""


class WandbTracker(Tracker):
    """Resumes a run on the server. An offline run cannot be resumed, so each attempt writes it anew."""

    def __init__(self, setup: TrackerSetup) -> None:
        self._setup, record = setup, setup.folder.record
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for theirs in ("WANDB_SERVICE", "WANDB_RESUME"):  # The first is set by a run in the user's code.
            os.environ.pop(theirs, None)
        has_credentials = any(map(os.environ.get, _CREDENTIALS))
        self._mode = os.environ["WANDB_MODE"] = os.environ.get("WANDB_MODE") or (
            "online" if has_credentials else "offline"
        )
        self._is_offline = self._mode in ("offline", "dryrun")
        parent = os.environ.get("WANDB_DIR") or setup.job.root
        if self._is_offline and not parent:
            raise NoDestination("WANDB_API_KEY")
        self._parent = Path(parent or tempfile.gettempdir()).expanduser().resolve()
        run_id = record.run_id if record else os.environ.get("WANDB_RUN_ID") or _new_id()
        if record is None and not os.environ.get("WANDB_RUN_ID"):
            setup.folder.remember(run_id, setup.job.digest)  # so that another try makes no second run
        if record and record.location and self._is_offline:
            _remove_offline_run(self._parent / "wandb" / Path(record.location).name, run_id)
        self._open(run_id)
        if setup.is_contradicted(self._held_step):
            setup.say(f"W&B's run {run_id} has steps of a different job, so this one gets a new run.")
            self._run.finish(exit_code=1)
            self._open(run_id := _new_id())
        location = Path(self._run.settings.sync_dir) if self._is_offline else None
        setup.folder.remember(run_id, setup.job.digest, location.name if location else "")
        if location:
            setup.say(f"W&B is offline; upload the run with `wandb sync {location}`, or set WANDB_API_KEY.")
        elif self._run.url:
            setup.say(f"W&B's run is at {self._run.url}")

    def write(self, steps: Sequence[StepValues]) -> None:
        for step, _, values in steps:
            if step > self._held_step:
                self._run.log(values, step=step, commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)

    def _open(self, run_id: str) -> None:
        import wandb  # It reads its variables when it is imported.

        self._run = wandb.init(
            id=run_id,
            name=os.environ.get("WANDB_NAME") or self._setup.job.name,
            project=os.environ.get("WANDB_PROJECT") or "autostage",
            dir=str(self._parent),
            config=self._setup.job.settings,
            resume=None if self._is_offline else "allow",
            reinit="finish_previous",
            settings=wandb.Settings(**_ONLY_WHAT_IS_LOGGED),
        )
        self._held_step = self._run.step - 1 if self._run.resumed else 0


def _new_id() -> str:
    return secrets.token_hex(8)


def _remove_offline_run(folder: Path, run_id: str) -> None:
    """Removes W&B's own files of an earlier attempt, and keeps any that the user has put there."""
    for name in (f"run-{run_id}.wandb", f"run-{run_id}.wandb.synced"):
        (folder / name).unlink(missing_ok=True)
    for name in ("debug.log", "debug-internal.log", "debug-core.log"):
        (folder / "logs" / name).unlink(missing_ok=True)
    for name in ("logs", "files", "tmp/code", "tmp", "."):
        with suppress(OSError):
            (folder / name).rmdir()
