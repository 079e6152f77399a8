import pytest

from autostage.runtime.launcher import launcher
from tests.runtime.shared_traces import asked_for


@pytest.fixture
def shared_trace(monkeypatch):
    """The ranks of this test skip their own traces; see shared_traces.py."""
    train = launcher.train

    def sharing(assignment, *arguments):
        with asked_for(assignment):
            train(assignment, *arguments)

    monkeypatch.setattr(launcher, "train", sharing)
