"""What earlier releases stored still opens. A folder under `stored/` is never regenerated."""

import shutil
from pathlib import Path

import pytest

from autostage.api.assignment import Assignment
from autostage.api.graph import Graph
from autostage.api.plan import Plan
from tests.runtime import harness

STORED = sorted((Path(__file__).parent / "stored").glob("v*"))


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_a_stored_run_opens_and_goes_on(folder, tmp_path):
    plan = Plan.from_json((folder / "run" / "plan.json").read_text())
    assert Graph.unpack((folder / "graph.txt").read_text()).fingerprint == plan.fingerprint
    assert Assignment.from_json((folder / "assignment.json").read_text()).plan == plan

    output, said = shutil.copytree(folder / "run", tmp_path / "run"), []
    assignment = harness.job("stored_job:stored_job", training={"steps": 5}, replicas=2)
    harness.assert_matches(harness.train(assignment, output, observe=said.append), harness.plain(assignment))
    assert any(str(event).startswith("Resuming after step 2") for event in said)
