"""The training benchmark can time a real `autostage run`."""

from functools import partial

import pytest

from benchmarks.training.jobs import start_autostage
from benchmarks.training.turns import Contender


@pytest.mark.slow
def test_each_rank_of_a_job_joins_once_and_reports_its_turns(tmp_path_factory):
    address = str(tmp_path_factory.mktemp("turns") / "referee")
    start = partial(start_autostage, "resnet", {"replicas": 2, "sharded": False}, address)
    contender = Contender(address, start, patience_seconds=400)
    try:
        assert 0 < contender.turn() < 400
    finally:
        contender.end()
