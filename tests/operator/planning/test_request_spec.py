"""The operator blanks only those fields of a spec that make no difference to the plan."""

import pytest

from autostage.api.resources.job import JobSpec, TrainingSettings
from autostage.operator.planning.request_spec import (
    IGNORED_FIELDS,
    IGNORED_SETTINGS,
    spec_for_attempt,
    spec_for_estimate,
)
from autostage.placement.planner import plan_validated
from tests.placement.builders import cpus, gpus, transformer

_FIELDS = {
    "entrypoint": "train:other",
    "params": {"width": 64},
    "code": {"configMap": "code"},
    "output": {"claimName": "runs", "discard": True},
    "queue": "team",
    "template": {"spec": {"containers": [{"name": "trainer", "resources": {"limits": {"memory": "1Mi"}}}]}},
    "suspend": True,
    "backoff_limit": 1,
    "active_deadline_seconds": 5,
    "ttl_seconds_after_finished": 5,
}
_SETTINGS = {
    "seed": 7,
    "shuffle": False,
    "fuse": True,
    "max_grad_norm": 1.0,
    "checkpoint_every_steps": 1,
    "keep_checkpoints": 9,
    "eval_every_steps": 1,
    "epochs": 2,
    "keep_best": {"patience": 1},
    "ema_decay": 0.5,
    "log_to": ["wandb"],
    "loader_workers": 64,
    "peer_timeout_seconds": 1,
    "stall_timeout_seconds": 1,
}


def _spec(device_type, fields=_FIELDS, settings=_SETTINGS, **training):
    training = {"steps": 2**20, "global_batch_size": 8, **settings, **training}
    return JobSpec(**fields, training=training, devices={"type": device_type, "min": 2, "max": 2})


def test_these_tests_set_every_ignored_field():
    assert (set(_FIELDS), set(_SETTINGS)) == (set(IGNORED_FIELDS), set(IGNORED_SETTINGS))


@pytest.mark.parametrize("compile", [None, True])
@pytest.mark.parametrize("device_type", ["cpu", "gpu"])
def test_the_plan_does_not_depend_on_what_is_blanked(device_type, compile):
    graph, topology = transformer(2), cpus(2, memory=2**38) if device_type == "cpu" else gpus(2)
    spec = _spec(device_type, compile=compile)
    own, attempt, estimate = (
        plan_validated(graph, topology, one, 600)
        for one in (spec, spec_for_attempt(spec, 2), spec_for_estimate(spec, 2))
    )
    assert attempt == own
    assert (estimate.dims, estimate.step_seconds) == (own.dims, own.step_seconds)


@pytest.mark.parametrize("blanked", [spec_for_estimate, spec_for_attempt])
@pytest.mark.parametrize("device_type", ["cpu", "gpu"])
def test_similar_jobs_make_equal_requests(device_type, blanked):
    plain = _spec(device_type, {"entrypoint": "train:job"}, {}, steps=2**20 + 5)
    assert blanked(_spec(device_type), 4).model_dump_json() == blanked(plain, 4).model_dump_json()


@pytest.mark.parametrize("device_type", ["cpu", "gpu"])
def test_the_length_reaches_the_planner_only_if_compiling_is_open(device_type):
    specs = (_spec(device_type, steps=5000, compile=compile) for compile in (None, True, False))
    assert [spec_for_attempt(spec, 2).training.steps for spec in specs] == [4096, 1, 1]


@pytest.mark.parametrize("blanked", [spec_for_estimate, spec_for_attempt])
def test_a_new_field_reaches_the_planner(blanked):
    class NewSettings(TrainingSettings):
        offload: bool | None = None

    class NewSpec(JobSpec):
        training: NewSettings
        budget: int | None = None

    spec = NewSpec(entrypoint="a:b", budget=3, training={"steps": 9, "global_batch_size": 8, "offload": True})
    sent = blanked(spec, 4)
    assert (sent.budget, sent.training.offload, sent.devices.max) == (3, True, 4)
