"""MLflow: the store that MLFLOW_TRACKING_URI names, or else a file store in the output folder.

The file store needs no database driver and no locks, which network volumes may lack.
"""

import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import urlparse

from autostage.runtime.trackers.interface import NoDestination, StepValues, Tracker, TrackerSetup
from autostage.runtime.trackers.redaction import redacted

_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A request that timed out may have arrived, so we ask what the run holds before sending it again.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
_REFUSED_IN_NAMES = re.compile(r"[^\w.\-/: ]|(?<![^/])[./]|/$")
_LONGEST_NAME_BYTES, _LONGEST_VALUE = 200, 6000


class MlflowTracker(Tracker):
    """Goes on with the run of an earlier attempt. MLflow deletes no value, so it gets each step only once."""

    def __init__(self, setup: TrackerSetup) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient  # It reads its variables when it is imported.

        folder, record = setup.folder.path, setup.folder.record
        uri = os.environ.get("MLFLOW_TRACKING_URI") or (folder and (folder / "mlruns").as_uri())
        if not uri:
            raise NoDestination("MLFLOW_TRACKING_URI")
        self._client, self._names_are_files = MlflowClient(uri), urlparse(uri).scheme in ("", "file")
        run = self._existing_run(record.run_id if record else os.environ.get("MLFLOW_RUN_ID"))
        if run and setup.is_contradicted(_last_steps(run).get("loss", 0)):
            setup.say(
                f"MLflow's run {run.info.run_id} has steps of a different job, so this one gets a new run."
            )
            run = None
        name = os.environ.get("MLFLOW_RUN_NAME") or setup.job.name
        run = run or self._client.create_run(self._experiment_id(), run_name=name)
        self._run_id, self._held_steps = run.info.run_id, _last_steps(run)
        setup.folder.remember(self._run_id, setup.job.digest)
        self._client.update_run(self._run_id, status="RUNNING")
        self._record_settings(setup, run.data.params)
        setup.say(f"MLflow's run is {self._run_id}, in {redacted(uri)}")

    def write(self, steps: Sequence[StepValues]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, int(1000 * time), step)
            for step, time, values in steps
            for key, value in zip(self._keys(values), values.values(), strict=True)
            if step > self._held_steps.get(key, 0)
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._run_id, "FINISHED" if finished else "KILLED")

    def _existing_run(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = name or "autostage"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _record_settings(self, setup: TrackerSetup, stored: dict[str, str]) -> None:
        """Logs the settings as parameters. Those cannot be changed, so a new value gets a name of its own."""
        from mlflow.entities import Param

        settings, new = dict(_flattened(setup.job.settings)), []
        for key, text in zip(self._keys(settings), settings.values(), strict=True):
            later = f"{key}.from_step_{setup.resumed_step + 1}"
            changes = [name for name in stored if re.fullmatch(rf"{re.escape(key)}\.from_step_\d+", name)]
            latest = max(changes, key=lambda name: int(name.rpartition("_")[2]), default=key)
            if stored.get(latest) != text and later not in stored:
                new.append(Param(later if key in stored else key, text))
        self._client.log_batch(self._run_id, params=new, synchronous=True)

    def _keys(self, names: Collection[str]) -> list[str]:
        """Returns the names in the characters that MLflow takes, with a checksum on any that would clash."""
        keys = []
        for name in names:
            key = _REFUSED_IN_NAMES.sub("_", name.replace("/", "_") if self._names_are_files else name)
            keys.append(key.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "_")
        uses = Counter(keys)
        return [
            key if key == name or uses[key] == 1 else f"{key}-{zlib.crc32(ascii(name).encode()):08x}"
            for key, name in zip(keys, names, strict=True)
        ]


def _last_steps(run: Any) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}", text[:_LONGEST_VALUE]
