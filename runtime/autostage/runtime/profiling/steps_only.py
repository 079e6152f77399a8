"""An entrypoint that wraps another, for a run that is only timed."""

from dataclasses import replace
from typing import Any

from autostage.runtime.entrypoint import call_entrypoint
from autostage.runtime.training import Training


def job(entrypoint: str, params: dict[str, Any]) -> Training:
    """Returns the job without evaluation, which could outlast the run, and without `on_save`.

    That callback might publish the throwaway model.
    """
    return replace(call_entrypoint(entrypoint, params), eval_dataset=None, on_save=None)
