from dataclasses import replace

import pytest
import torch

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.entrypoint import call_for_trial
from autostage.runtime.settings import require_evaluation_data, resolve_settings
from tests.runtime.jobs import overfitting


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from range(5)


def settings(**fields):
    return TrainingSettings(global_batch_size=10, **fields)


def clipped():
    def configure(given):
        assert given.steps == 6
        return given.model_copy(update={"max_grad_norm": 0.5, "log_to": ["wandb"]})

    return replace(overfitting.job(), configure=configure)


@pytest.mark.parametrize(
    ("samples", "epochs", "steps"), [(100, 3, 30), (101, 1, 11), (100, 1.1, 11), (3, 0.1, 1)]
)
def test_epochs_are_rounded_up_to_a_step(samples, epochs, steps):
    assert resolve_settings(overfitting.job(samples=samples), settings(epochs=epochs)).steps == steps


def test_a_stream_has_no_epochs():
    training = replace(overfitting.job(), dataset=Stream())
    with pytest.raises(UserError, match="epochs needs a data set with a length"):
        resolve_settings(training, settings(epochs=1))
    with pytest.raises(UserError, match=r"set training\.evalEverySteps"):
        require_evaluation_data(training, settings(steps=1, keep_best={}))


def test_keep_best_needs_an_evaluation():
    with pytest.raises(UserError, match="keepBest is set, but"):
        require_evaluation_data(
            replace(overfitting.job(), eval_dataset=None), settings(steps=1, keep_best={})
        )


def test_configure_may_change_only_what_no_plan_depends_on():
    assert resolve_settings(clipped(), settings(epochs=3)).max_grad_norm == 0.5
    changing = replace(overfitting.job(), configure=lambda s: s.model_copy(update={"precision": "bf16"}))
    with pytest.raises(UserError, match=r"changes training\.precision, which only the manifest"):
        resolve_settings(changing, settings(steps=1))


def test_a_trial_is_configured_as_the_real_job_but_publishes_nothing():
    real = settings(epochs=3)
    trial = resolve_settings(
        call_for_trial("tests.runtime.test_settings:clipped", {}, real.model_dump()), real.for_trial(2)
    )
    assert (trial.steps, trial.max_grad_norm, trial.log_to) == (2, 0.5, None)
