"""What training changes outside the model's tensors reaches loader workers, and outlasts a resume."""

from dataclasses import replace

import pytest
import torch

from autostage.runtime.checkpoint.variables import Variables
from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import drawing_data


@pytest.mark.parametrize(("entrypoint", "pins"), [("in_the_pass", {}), ("in_the_update", {"replicas": 2})])
def test_a_resume_restores_the_variables_of_the_jobs_code(entrypoint, pins, tmp_path):
    for steps in (2, 5):
        check(job(f"annealing:{entrypoint}", training={"steps": steps}, **pins), tmp_path)


@pytest.mark.slow
def test_a_data_sets_cursor_does_not_move_twice(tmp_path):
    def losses(steps, folder):
        return harness.train(job("annealing:beside_a_cursor", training={"steps": steps}), folder).losses

    losses(2, tmp_path / "resumed")
    assert losses(4, tmp_path / "resumed") == losses(4, tmp_path / "unbroken")


def test_a_curriculum_reaches_loader_workers_and_outlasts_a_resume(tmp_path):
    for steps in (2, 5):
        assignment = job("drawing_data:curriculum", training={"steps": steps, "loaderWorkers": 1})
        actual = harness.train(assignment, tmp_path)
    levels = iter(torch.arange(5.0)[:, None].expand(5, 8))
    served = replace(drawing_data.curriculum(), dataset=[0], collate_fn=lambda _: next(levels))
    harness.assert_matches(actual, harness.plain(assignment, training=served))


def test_flags_that_are_state_outlast_resumes_and_one_that_opens_a_log_does_not(tmp_path):
    """The phase begins in the first step of the second process, and the fourth must still be in it."""
    for steps in (3, 4, 5, 6):
        check(job("annealing:in_phases", training={"steps": steps}), tmp_path)


def test_an_older_checkpoint_restores_the_items_of_a_container_that_is_now_stored_whole():
    state = {"steps": 0, "dtype": torch.float32}
    variables = Variables({"hook 0": lambda: state}, [], [])
    variables.restore({("hook 0/state/state", "steps"): 2}, {})
    assert state == {"steps": 2, "dtype": torch.float32}
