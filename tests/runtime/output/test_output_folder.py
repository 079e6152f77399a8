"""A folder belongs to one run, and nothing in it is lost: not to another job, to damage, or to tidying."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from autostage.api.documents.reports import Progress, steps_trained
from autostage.api.errors import UserError
from autostage.runtime import local
from autostage.runtime.checkpoint.takeover import take_over
from autostage.runtime.identity.job import IdentifiedJob
from autostage.runtime.output.folder import FolderOwner, OutputFolder, RunRecord
from autostage.runtime.output.model_folder import finish_replacing, replace_model
from tests.runtime import harness

NEWEST = Path("checkpoints/step-00000006")


def job(steps=6, on_change=None, batch=8, pins=None, **params):
    settings = {"steps": steps, "checkpointEverySteps": 3, "globalBatchSize": batch}
    assignment = harness.job("small_runs:plain", params, training=settings, **pins or {})
    return assignment.model_copy(update={"on_change": on_change})


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(assignment, output):
    """Returns the result, what the ranks said, and what the job would report of its steps."""
    events = []
    result = harness.train(assignment, output, observe=events.append)
    last = [event for event in events if isinstance(event, Progress)][-1]
    said = " ".join(event for event in events if isinstance(event, str))
    return result, said, steps_trained(last.first_step, last.step)


def offer(assignment, output, run_id="another", attempt=1):
    """What rank 0 does first, in this process."""
    assignment = assignment.model_copy(
        update={"output_dir": str(output), "run_id": run_id, "attempt": attempt}
    )
    return take_over(OutputFolder.of(assignment), IdentifiedJob(assignment, harness.training_of(assignment)))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    assert train(job(), output)[2] == "trained 6 steps"
    return output


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "output")


def test_another_job_is_refused_before_its_trace_with_the_differences(output):
    before, other = files(output), job(rate=0.1, shift=1.0, batch=4)
    harness.start(other.spec)
    with pytest.raises(UserError) as refusal:
        local.check_output(other, output)
    for words in (
        "params.rate was unset and is 0.1",
        "globalBatchSize was 8 and is 4",
        "samples of",
        "onChange",
    ):
        assert words in refusal.value.message
    assert files(output) == before


def test_more_steps_and_other_pins_are_the_same_run_and_fewer_steps_are_not(output):
    assert offer(job(steps=9, pins={"stages": 2}), output) is None
    with pytest.raises(UserError, match=r"has trained 6 steps, so it is already past training.steps \(4\)"):
        offer(job(steps=4, on_change="Resume"), output)


def test_resume_goes_on_with_the_changes(output):
    result, _, trained = train(job(steps=7, on_change="Resume", rate=0.0), output)
    assert trained == "trained 1 step, from the checkpoint of step 6 to step 7"
    assert harness.update_error(result, harness.plain(job())) < 1e-4
    assert offer(job(steps=8, rate=0.0), output) is None


def test_restart_moves_the_old_run_aside_once(output):
    before, other = files(output), job(on_change="Restart", rate=0.1)
    result, _, trained = train(other, output)
    harness.assert_matches(result, harness.plain(other))
    assert trained == "trained 6 steps" and files(output / "previous" / "1") == before

    run_id = json.loads((output / "run.json").read_text())["runId"]
    assert offer(other, output, run_id, attempt=2) is None and offer(other, output) is None
    with pytest.raises(UserError, match="holds this job as it was"):
        offer(job(on_change="Restart", rate=0.2), output, run_id, attempt=2)
    assert list((output / "previous").iterdir()) == [output / "previous" / "1"]


class Killed(BaseException):
    pass


def killed_at(moment, monkeypatch, act):
    """Returns whether `act` got as far as that many renames."""
    calls = []

    def dying(original):
        def call(*arguments):
            calls.append(None)
            if len(calls) > moment:
                raise Killed
            return original(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, dying(getattr(Path, name)))
        try:
            act()
        except Killed:
            return True
    return False


@pytest.mark.slow
def test_a_restart_survives_a_kill_at_any_moment(finished, tmp_path, monkeypatch):
    other = job(on_change="Restart", rate=0.1)
    for moment in range(99):
        output = shutil.copytree(finished, tmp_path / str(moment))
        killed = killed_at(moment, monkeypatch, lambda output=output: offer(other, output))
        offer(other, output, attempt=2)
        assert files(output / "previous" / "1") == files(finished)
        assert {name for name in files(output) if not name.startswith("previous/1/")} == {"run.json"}
        if not killed:
            break
    assert moment > 5


@pytest.mark.slow
def test_a_model_without_checkpoints_is_not_replaced(output):
    shutil.rmtree(output / "checkpoints")
    before = files(output)
    for other in (job(hidden=8), job(hidden=8, on_change="Resume"), job(steps=2)):
        with pytest.raises(UserError, match="its model is finished and it has no checkpoint"):
            offer(other, output)
    assert files(output) == before


def test_a_run_that_saved_nothing_does_not_hold_its_folder(output):
    shutil.rmtree(output / "checkpoints")
    shutil.rmtree(output / "model")
    assert offer(job(rate=0.1), output) is None


def test_the_users_files_stay(output):
    own = ["model/README.md", "model/cards/a.md", "checkpoints/step-1/state.pt", "plan.json", "profile.json"]
    own += ["checkpoints/step-00000003/notes.txt", "plan.measured.json", "checkpoints/.step-mine.partial/a"]
    for name in own:
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_text('{"version": 1, "mine": true}')
    longer = job(steps=9)
    longer.spec.training.keep_checkpoints = 1
    result, said, _ = train(longer, output)
    harness.assert_matches(result, harness.plain(longer))
    assert all((output / name).read_text() == '{"version": 1, "mine": true}' for name in own)
    assert list(files(output / "checkpoints/step-00000003")) == ["notes.txt"]
    assert not (output / NEWEST).exists()
    assert "plan.json is yours" in said


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "model/a", "checkpoints/step-00000003/a"])
@pytest.mark.quick_cases(2)
def test_a_users_file_that_a_run_could_not_do_without_is_refused(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="was not written by Autostage"):
        offer(job(on_change="Restart"), tmp_path)
    assert files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("ours", ["model.safetensors.index.json", "adapter_config.json"])
def test_a_users_weights_are_kept_where_no_loader_takes_them_for_the_new_model(ours, tmp_path):
    folder = OutputFolder(str(tmp_path), FolderOwner(run_id="a", attempt=1))
    folder.write_record(RunRecord(run_id="a", attempt=1))
    (best := tmp_path / "model-best").mkdir()
    for name in ("model.safetensors", "config.json"):
        (best / name).write_text("mine")
    (partial := folder.partial(tmp_path, best.name)).mkdir()
    (partial / ours).write_text("new")
    replace_model(folder, partial, lambda: None, best.name)
    config = "config.json.kept-1" if ours == "adapter_config.json" else "config.json"
    assert files(best) == {ours: b"new", "model.safetensors.kept-1": b"mine", config: b"mine"}


def test_replacing_the_model_survives_a_kill_at_any_moment(finished, tmp_path, monkeypatch):
    own = {"README.md": b"mine", "config.json": b"mine too"}
    old = files(finished / "model") | own
    new = {"README.md": b"mine", "config.json": b"new", "config.json.kept-1": b"mine too"}
    for moment in range(99):
        output = shutil.copytree(finished, tmp_path / str(moment))
        folder = OutputFolder(str(output), FolderOwner.model_validate_json((output / "run.json").read_text()))
        (partial := folder.partial(output, "model")).mkdir()
        (partial / "config.json").write_text("new")
        for name, text in own.items():
            (folder.model / name).write_bytes(text)
        killed = killed_at(moment, monkeypatch, lambda f=folder, p=partial: replace_model(f, p, lambda: None))
        finish_replacing(folder, lambda: None)
        assert files(folder.model) in ([old, new] if killed else [new])
        if not killed:
            break
    assert moment > 4


def zero(output, key=None, name="rank-00000.tensors", folder=NEWEST):
    """2 KiB of that key's values, or the whole file."""
    path = output / folder / name
    index = json.loads((output / folder / "index.json").read_text())
    position, length = (index["entries"][key]["chunks"][0][1], 2048) if key else (0, path.stat().st_size)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(length), position)


class Planted:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def plant_pickles(output):
    for path in (output / NEWEST).iterdir():
        if path.name != "checkpoint.json":
            path.write_bytes(pickle.dumps(Planted(output / "ran")).ljust(path.stat().st_size))


def shift_position(output):
    manifest = output / NEWEST / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"samples": 48', '"samples": 40'))


@pytest.mark.parametrize(
    ("damage", "pins"),
    [
        pytest.param(lambda output: zero(output, "model/0.weight"), {"tensor": 2}, id="a weight"),
        pytest.param(
            lambda output: zero(output, "optimizer/2.weight/momentum_buffer"), {"stages": 2}, id="momentum"
        ),
        pytest.param(zero, {}, id="a whole file"),
        pytest.param(plant_pickles, {}, id="pickles"),
        pytest.param(shift_position, {}, id="the manifest", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(damage, pins, output):
    damage(output)
    result, said, trained = train(job(pins=pins), output)
    harness.assert_matches(result, harness.plain(job()))
    assert f"Skipping the damaged checkpoint {output / NEWEST}" in said
    assert trained == "trained 3 steps, from the checkpoint of step 3 to step 6"
    assert (output / "checkpoints" / "damaged-step-00000006").exists() and not (output / "ran").exists()


def test_if_no_checkpoint_is_sound_nothing_is_changed(output):
    zero(output, "optimizer/0.weight/momentum_buffer")
    zero(output, "model/2.weight", folder="checkpoints/step-00000003")
    before = files(output)
    with pytest.raises(UserError, match=r"every checkpoint .* is damaged .*model/2.weight"):
        train(job(steps=9), output)
    assert files(output) == before


def test_an_evaluation_writes_only_its_own_line(output):
    folder = OutputFolder(str(output), FolderOwner.model_validate_json((output / "run.json").read_text()))
    metrics, records = output / "metrics.jsonl", harness.read_metrics(output)
    with metrics.open("rb") as follower:  # It would not see a file that had taken this one's place.
        for step, loss in [(6, 0.123456789), (6, 0.5), (7, 0.25)]:
            folder.add_to_record(step, eval_loss=loss)
        assert list(map(json.loads, follower)) == [*records[:-1], records[-1] | {"eval_loss": 0.5}]
