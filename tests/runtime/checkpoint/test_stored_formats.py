"""What earlier releases stored still opens. A folder under `stored/` is never regenerated."""

import shutil
from pathlib import Path

import pytest

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.runtime import local
from autostage.runtime.checkpoint.formats.opening import read_checkpoint
from tests.runtime import harness

STORED = sorted((Path(__file__).parents[1] / "stored").glob("v*"))


def stored_job(**settings):
    return harness.job("tests.runtime.stored_job:stored_job", training={"steps": 5, **settings}, replicas=2)


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_a_stored_run_opens_and_goes_on(folder, tmp_path):
    plan = Plan.from_json((folder / "run" / "plan.json").read_text())
    assert Graph.unpack((folder / "graph.txt").read_text()).fingerprint == plan.fingerprint
    assert Assignment.from_json((folder / "assignment.json").read_text()).plan == plan

    output, said = shutil.copytree(folder / "run", tmp_path / "run"), []
    assignment = stored_job()
    harness.assert_matches(harness.train(assignment, output, observe=said.append), harness.plain(assignment))
    assert any(str(event).startswith("Resuming after step 2") for event in said)


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_another_job_is_refused_by_what_a_stored_run_records(folder):
    other = stored_job(seed=1, globalBatchSize=4)
    harness.start(other.spec)
    with pytest.raises(
        UserError, match=r"(training.(seed was 0 and is 1|globalBatchSize was 8 and is 4).*){2}"
    ):
        local.check_output(other, folder / "run")


def test_damage_and_pickles_in_version_1_are_found_and_not_run(tmp_path):
    checkpoint = shutil.copytree(STORED[0] / "run" / "checkpoints" / "step-00000002", tmp_path / "step")
    bias, file = read_checkpoint(checkpoint)["model/0.bias"].numpy().tobytes(), checkpoint / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(bias, bytes(len(bias))))
    with pytest.raises(UserError, match="does not match its checksums"):
        read_checkpoint(checkpoint)

    metadata, planted = checkpoint / ".metadata", f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    metadata.write_bytes(planted.ljust(metadata.stat().st_size))
    with pytest.raises(UserError, match="is not what a checkpoint holds"):
        read_checkpoint(checkpoint)
    assert not (tmp_path / "ran").exists()
