"""A run can end at any moment and go on under any plan."""

import json
import os
import random
import shutil
import signal
import time

import psutil
import pytest

from autostage.api.documents.reports import Progress
from autostage.api.errors import UserError
from autostage.runtime.output.folder import FolderOwner, OutputFolder
from tests.runtime import harness
from tests.runtime.harness import check, job

MODEL = "language_models:language_model"
SETTINGS = {"steps": 7, "checkpointEverySteps": 2}

pytestmark = pytest.mark.usefixtures("shared_trace")


def saved_steps(output):
    return sorted(int(path.name[5:]) for path in (output / "checkpoints").glob("step-*"))


def resuming(assignment):
    """A fault is brought in through the entrypoint, which makes the job another."""
    return assignment.model_copy(update={"on_change": "Resume"})


def assert_resumes(output, after, **pins):
    said = []
    assignment = resuming(job(MODEL, training=SETTINGS, **pins))
    harness.assert_matches(harness.train(assignment, output, observe=said.append), harness.plain(assignment))
    assert any(str(event).startswith(f"Resuming after step {after},") for event in said)
    assert [record["step"] for record in harness.read_metrics(output)] == list(range(1, 8))
    assert not list(output.rglob("*.partial"))
    return said


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    output = tmp_path_factory.mktemp("four-steps")
    harness.train(job(MODEL, training={**SETTINGS, "steps": 4}, stages=2), output)
    return output


@pytest.fixture
def output(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "output")


def test_a_checkpoint_passes_through_every_kind_of_plan(tmp_path):
    plans = [
        {"stages": 2, "tensor": 2},
        {"replicas": 2, "sharded": True},
        {"stages": 3},
        {"stages": 2, "replicas": 2, "sharded": True},
        {"replicas": 2, "tensor": 2, "sharded": True},
        {"replicas": 2},
        {},
    ]
    for steps, pins in enumerate(plans, 1):
        assignment = job(MODEL, training={"steps": steps}, **pins)
        check(assignment, tmp_path, harness.plan_of(job(MODEL, **pins)))
    assert saved_steps(tmp_path) == [5, 6, 7]


@pytest.mark.parametrize(
    ("moment", "pins"),
    [
        ("data half written", {"stages": 3}),
        pytest.param("before the manifest", {"replicas": 2}, marks=pytest.mark.slow),
        ("before the rename", {"stages": 2}),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_kill_in_the_middle_of_a_save(moment, pins, tmp_path):
    with pytest.raises(UserError, match="killed by SIGKILL"):
        harness.train(
            job("faults:killed_while_saving", {"moment": moment}, training=SETTINGS, stages=2), tmp_path
        )
    assert list((tmp_path / "checkpoints").glob(".step-00000004*"))
    assert_resumes(tmp_path, 2, **pins)


@pytest.mark.slow
def test_kills_at_random_moments_under_changing_plans(tmp_path):
    draw, settings = random.Random(0), {"steps": 60, "checkpointEverySteps": 1, "maxGradNorm": 1.0}
    for pins in [{"stages": 2}, {"stages": 3}, {"replicas": 2}] * 2:
        seen, patience = [], draw.randint(2, 4)

        def kill_all(event, seen=seen, patience=patience):
            seen += [event] if isinstance(event, Progress) else []
            if len(seen) == patience:
                time.sleep(draw.uniform(0, 0.03))
                servers = [
                    child
                    for child in psutil.Process().children()
                    if "forkserver" in " ".join(child.cmdline())
                ]
                for rank in (rank for server in servers for rank in server.children()):
                    rank.send_signal(signal.SIGKILL)
                seen.append(None)

        with pytest.raises(UserError, match="SIGKILL"):
            harness.train(job(MODEL, training=settings, **pins), tmp_path, observe=kill_all)
    assert saved_steps(tmp_path)
    check(job(MODEL, training=settings, stages=2), tmp_path)


@pytest.mark.parametrize("pins", [{"stages": 2}, {"replicas": 2}], ids=str)
def test_under_the_same_plan_resuming_is_exact_with_dropout(pins, tmp_path):
    def run(name, steps):
        settings = {"steps": steps, "shuffle": True}
        assignment = job(MODEL, {"dropout": 0.3, "optimizer": "adamw"}, training=settings, **pins)
        return harness.train(assignment, tmp_path / name)

    run("resumed", 3)
    resumed, straight = run("resumed", 6), run("straight", 6)
    assert resumed.losses == straight.losses
    assert all(resumed.weights[name].equal(weight) for name, weight in straight.weights.items())


def test_a_truncated_checkpoint_falls_back_to_the_one_before(output):
    file = output / "checkpoints" / "step-00000004" / "rank-00001.tensors"
    os.truncate(file, file.stat().st_size // 2)
    said = assert_resumes(output, 2, stages=3)
    assert any("Skipping the damaged checkpoint" in str(event) for event in said)


def test_a_full_disk_loses_nothing_already_saved(output):
    with pytest.raises(UserError, match=r"step 6 could not be written.*earlier ones are intact"):
        harness.train(
            resuming(
                job("faults:misbehaving", {"how": "fill the disk", "step": 1}, training=SETTINGS, stages=2)
            ),
            output,
        )
    assert saved_steps(output) == [2, 4]
    assert_resumes(output, 4, replicas=2)


@pytest.mark.parametrize(
    ("step", "words"), [(1, "loss of step 6 is not"), (2, "weights after step 6 are not")]
)
@pytest.mark.quick_cases(1)
def test_non_finite_values_never_reach_a_checkpoint(step, words, output):
    with pytest.raises(UserError, match=words):
        harness.train(
            resuming(job("faults:misbehaving", {"how": "poison", "step": step}, training=SETTINGS, stages=2)),
            output,
        )
    assert saved_steps(output) == [2, 4]


def test_sigterm_to_one_rank_makes_all_save_at_one_step(tmp_path):
    settings = {"steps": 7, "loaderWorkers": 1}
    with pytest.raises(UserError, match="stopped after step 3; its checkpoint is saved"):
        harness.train(job("faults:misbehaving", {"how": "terminate"}, training=settings, stages=3), tmp_path)
    assert_resumes(tmp_path, 3, stages=2)


@pytest.mark.parametrize(
    ("params", "settings", "words"),
    [
        ({"layers": 3}, {}, "is of a different model"),
        ({"optimizer": "adamw"}, {}, "state of SGD, not of AdamW"),
        ({}, {"steps": 3}, "already past"),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_checkpoint_that_cannot_be_resumed_is_refused_and_left_as_it_was(params, settings, words, output):
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=words):
        harness.train(resuming(job(MODEL, params, training={**SETTINGS, **settings}, stages=2)), output)
    assert before == {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}


def test_a_checkpoint_of_a_later_format_is_refused_not_skipped(output):
    manifest = output / "checkpoints" / "step-00000004" / "checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        harness.train(job(MODEL, training=SETTINGS), output)


def test_a_superseded_attempt_cannot_write(tmp_path):
    plan = harness.plan_of(job(MODEL))
    old, new = (OutputFolder(str(tmp_path), FolderOwner(run_id="job", attempt=attempt)) for attempt in (1, 2))
    old.claim(plan, 0)
    new.claim(plan, 0)
    for write in (old.check_owner, lambda: old.log({}), lambda: old.claim(plan, 0)):
        with pytest.raises(UserError, match="attempt 2 of this job has taken over"):
            write()


def test_a_users_own_model_folder_is_never_replaced(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="was not written by Autostage"):
        harness.train(job(MODEL), tmp_path)


@pytest.mark.parametrize(
    ("entrypoint", "params"),
    [
        ("odd", {"habit": "counter"}),
        ("odd", {"habit": "buffer counter"}),
        ("odd", {"habit": "replaced buffer"}),
        ("normalised", {}),
        ("scheduled", {}),
    ],
    ids=str,
)
def test_state_outside_the_weights_is_resumed_too(entrypoint, params, tmp_path):
    for steps in (2, 4):
        actual, expected = check(job(f"odd_habits:{entrypoint}", params, training={"steps": steps}), tmp_path)
    assert actual.weights["average"] == pytest.approx(expected.weights["average"])


def test_a_longer_run_follows_its_own_schedule(tmp_path):
    harness.train(job("odd_habits:scheduled", {"total": 4}, training={"steps": 4}), tmp_path)
    longer = harness.train(
        resuming(job("odd_habits:scheduled", {"total": 9}, training={"steps": 9})), tmp_path
    )
    assert len(longer.losses) == 9  # The first schedule raises at its fifth step.


@pytest.mark.slow
def test_a_failure_in_the_last_evaluation_does_not_lose_the_run(tmp_path):
    with pytest.raises(UserError, match=r"language_models.py:\d+.*index out of range"):
        harness.train(job("language_models:bad_evaluation", stages=2), tmp_path)
    check(resuming(job(MODEL, {"evaluate": True})), tmp_path)
    assert "eval_loss" in harness.read_metrics(tmp_path)[-1]


@pytest.mark.parametrize("kind", ["counting", pytest.param("lbfgs", marks=pytest.mark.slow)])
def test_an_optimizers_attributes_lists_and_settings_from_the_weights_are_resumed(kind, tmp_path):
    assignment = job("small_runs:odd_optimizer", {"kind": kind}, training={**SETTINGS, "steps": 4})
    straight = harness.train(assignment, tmp_path).weights
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000004")
    resumed = harness.train(assignment, tmp_path).weights
    assert all(resumed[name].equal(weight) for name, weight in straight.items())
