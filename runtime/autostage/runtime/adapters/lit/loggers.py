"""Turns Lightning's loggers into `training.logTo`, and their settings into the trackers' variables."""

from typing import Any

from autostage.runtime.adapters.common.refusal import refused

TRACKERS = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb", "MLFlowLogger": "mlflow"}
_DEFAULT_PROJECT = "lightning_logs"
_WANDB_VARIABLES = {
    **{name: f"WANDB_{name.upper()}" for name in ("name", "project", "entity", "notes", "tags", "mode")},
    **{"id": "WANDB_RUN_ID", "group": "WANDB_RUN_GROUP", "job_type": "WANDB_JOB_TYPE"},
}


def tracker_variables(logger: Any) -> dict[str, str]:
    """Returns the environment variables that say what the logger's arguments do, apart from its folder."""
    name = type(logger).__name__
    for option in ("log_model", "prefix", "artifact_location", "log_graph"):
        if getattr(logger, f"_{option}", None):
            raise refused(f"{name}({option}=...)", "leave it unset")
    if name == "WandbLogger":
        found = _of_wandb(logger)
    elif name == "MLFlowLogger":
        found = _of_mlflow(logger)
    else:
        found = {}
    return {
        variable: ",".join(value) if isinstance(value, list | tuple) else str(value)
        for variable, value in found.items()
        if value and value != _DEFAULT_PROJECT
    }


def _of_wandb(logger: Any) -> dict[str, Any]:
    given = {option: value for option, value in logger._wandb_init.items() if value}
    for option in sorted(given.keys() - _WANDB_VARIABLES.keys() - {"dir", "resume"}):
        raise refused(f"WandbLogger({option}=...)", "remove it; spec.params are recorded as the run's config")
    if logger._offline:
        given["mode"] = "offline"
    return {variable: given.get(option) for option, variable in _WANDB_VARIABLES.items()}


def _of_mlflow(logger: Any) -> dict[str, Any]:
    if logger.tags:
        raise refused("MLFlowLogger(tags=...)", "remove it; spec.params are recorded as the run's parameters")
    return {
        "MLFLOW_TRACKING_URI": None if logger._tracking_uri.startswith("file:") else logger._tracking_uri,
        "MLFLOW_EXPERIMENT_NAME": logger._experiment_name,
        "MLFLOW_RUN_NAME": logger._run_name,
        "MLFLOW_RUN_ID": logger._run_id,
    }
