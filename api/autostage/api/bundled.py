"""Finds the chart, the CRDs and the demo job, in a wheel or in a checkout."""

from pathlib import Path


def bundled(relative: str) -> Path:
    """Returns the installed copy of a repository path, such as `charts/autostage` or `manifests/demo`."""
    namespace = Path(__file__).resolve().parents[1]
    in_wheel = namespace / "bundled"
    return (in_wheel if in_wheel.is_dir() else namespace.parents[1]) / relative
