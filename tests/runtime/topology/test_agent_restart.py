"""The agent makes way for a new container when a driver upgrade has taken its GPUs away."""

import pytest

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.runtime.host import api_server
from autostage.runtime.topology import agent


class StillRunning(Exception):
    pass


def run(answers, monkeypatch):
    """One reading a minute, on a clock that only sleeping moves. Returns how many were made."""
    made = []

    def read():
        if len(made) == len(answers):
            raise StillRunning
        made.append(answers[len(made)])
        if not made[-1]:
            raise UserError("Driver/library version mismatch")
        return NodeGpus(gpus=[Gpu()], links=[["X"]])

    class Clock:
        monotonic = staticmethod(lambda: 60 * len(made))
        sleep = staticmethod(lambda seconds: None)

    monkeypatch.setattr(agent, "time", Clock)
    monkeypatch.setattr(api_server, "get_metadata", lambda path: {})
    monkeypatch.setattr(api_server, "merge_patch", lambda path, patch: None)
    agent.TopologyAgent("n1", read, restart_after_seconds=600).run(60)
    return len(made)


def test_it_ends_when_its_gpus_stay_away(monkeypatch):
    assert run([True] + [False] * 30, monkeypatch) == 12


@pytest.mark.parametrize("answers", [[False] * 30, ([True] + [False] * 9) * 3], ids=["never", "briefly"])
def test_it_does_not_end_on_a_node_without_a_driver_or_for_a_short_outage(answers, monkeypatch):
    with pytest.raises(StillRunning):
        run(answers, monkeypatch)
