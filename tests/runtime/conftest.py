import pytest

from autostage.runtime import entrypoint
from autostage.runtime.launcher import launcher
from tests.runtime.shared_traces import asked_for


@pytest.fixture(autouse=True)
def _no_job_is_loaded(monkeypatch):
    """A process of the product loads one job, whose device counts would here reach the next test."""
    monkeypatch.setattr(entrypoint, "_device_counts", ())


@pytest.fixture
def shared_trace(monkeypatch):
    """The ranks of this test skip their own traces; see shared_traces.py."""
    train = launcher.train

    def sharing(assignment, *arguments):
        with asked_for(assignment):
            train(assignment, *arguments)

    monkeypatch.setattr(launcher, "train", sharing)
