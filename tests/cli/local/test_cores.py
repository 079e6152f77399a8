"""A local run weighs one device on all cores against several on a core each."""

import pytest

from autostage.api.resources.job import JobSpec
from autostage.cli.local.job import plan_for_this_machine
from autostage.runtime import local
from benchmarks.operator.load import graph


def planned(**devices):
    spec = JobSpec.model_validate(
        {
            "entrypoint": "train:job",
            "training": {"steps": 1, "globalBatchSize": 4},
            "devices": {"type": "cpu", **devices},
            "parallelism": {"placer": "dp"},
        }
    )
    return plan_for_this_machine(graph(0), local.this_machine(spec), spec)


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: range(4))


def test_allowing_more_devices_never_slows_a_local_run():
    assert planned(min=1, max=4).step_seconds <= planned(min=1, max=1).step_seconds


def test_the_least_number_of_devices_still_holds():
    assert planned(min=2, max=4).devices >= 2
