"""Reads what planning needs from Helm values files, as `helm install --values` would take them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.manifests.job_defaults import JobDefaults, merged
from autostage.api.manifests.validation import Location, Model, closest, validate
from autostage.api.manifests.yaml_files import read_objects
from autostage.api.resources.job import JobSpec

_OURS = [field.alias for field in ClusterSettings.model_fields.values()]
# Helm allows the first in any chart, and `helm get values` prints one of the others as its first line.
_FROM_HELM = ["global", "USER-SUPPLIED VALUES", "COMPUTED VALUES"]


def read_settings(paths: Sequence[Path]) -> ClusterSettings:
    """Returns the hardware settings in the values files. A later file overrides an earlier one."""
    values = _read(paths)
    return _validated(paths, ClusterSettings, {key: value for key, value in values.items() if key in _OURS})


def with_default_template(spec: JobSpec, paths: Sequence[Path]) -> JobSpec:
    """Returns the spec with its template merged over `jobDefaults.template`, as the operator merges them."""
    defaults = _validated(paths, JobDefaults, _read(paths).get("jobDefaults", {}), ("jobDefaults",))
    return spec.model_copy(update={"template": merged(defaults.template, spec.template)})


def _read(paths: Sequence[Path]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path in paths:
        for document in read_objects(path):
            _check_keys(path, document)
            values = _merged(values, document)
    return values


def _validated(paths: Sequence[Path], model: type[Model], values: Any, at: Location = ()) -> Model:
    try:
        return validate(model, values, at)
    except UserError as error:
        source = " + ".join(map(str, paths))
        lines = (f"{source}: {line}" for line in error.message.splitlines())
        raise UserError("\n".join(lines), "InvalidFile") from None


def _check_keys(path: Path, document: dict[str, Any]) -> None:
    (defaults,) = read_objects(bundled("charts/autostage/values.yaml"))
    for key in document:
        if key not in defaults and key not in _FROM_HELM:
            guess = closest(key, list(defaults))
            remedy = f"did you mean {guess}?" if guess else "give a values file of the autostage chart"
            raise UserError(f"{path}: {key:.80}: the chart has no such value; {remedy}", "InvalidFile")


def _merged(earlier: Any, later: Any) -> Any:
    """Helm merges mappings, drops a key that is set to null, and replaces everything else."""
    if not isinstance(later, dict):
        return later
    earlier = earlier if isinstance(earlier, dict) else {}
    both = earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
    return {key: value for key, value in both.items() if value is not None}
