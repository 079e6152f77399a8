"""The trackers that a job can name. To add one, write a `Tracker`, and list it here and in `TrackerName`."""

from typing import NamedTuple

from autostage.api.resources.job import TrackerName


class TrackerEntry(NamedTuple):
    """Where to find a tracker's class, and the package that it imports."""

    module: str
    class_name: str
    package: str


TRACKERS: dict[TrackerName, TrackerEntry] = {
    "tensorboard": TrackerEntry(
        "autostage.runtime.trackers.tensorboard", "TensorBoardTracker", "tensorboard"
    ),
    "wandb": TrackerEntry("autostage.runtime.trackers.wandb", "WandbTracker", "wandb"),
    "mlflow": TrackerEntry("autostage.runtime.trackers.mlflow", "MlflowTracker", "mlflow"),
}
"""A tracker's name is also that of its extra, and of its folder in the output folder."""
