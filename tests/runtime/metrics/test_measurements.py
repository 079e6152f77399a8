"""A delay that is put into one activity shows there, and nowhere else."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from autostage.api.documents.measurements import Measurements
from autostage.api.documents.output_files import MEASUREMENTS_FILE
from autostage.report import diagnosis
from autostage.runtime import local
from autostage.runtime.launcher.launcher import CheckpointSaved
from autostage.runtime.metrics.loss_curve import LossCurve
from autostage.runtime.timing.clock import Activity, ActivityClock
from tests import gpus
from tests.runtime import harness
from tests.runtime.jobs.delays import DELAY, HEAVY_BYTES

ACTIVITIES = "compute", "communication", "idle", "data_wait", "checkpoint"
TWO_STAGES, TWO_REPLICAS = {"stages": 2, "microbatches": 1}, {"replicas": 2, "microbatches": 1}
EVERY_STEP = {"training": {"checkpointEverySteps": 1}}


def stored(folder):
    return Measurements.from_json((folder / MEASUREMENTS_FILE).read_text())


def delayed_activities(measured):
    return [[a for a in ACTIVITIES if getattr(s, f"{a}_seconds") > 0.6 * DELAY] for s in measured.stages]


@pytest.mark.parametrize(
    ("entrypoint", "pins", "delayed", "cause"),
    [
        ("slow_data", TWO_STAGES, ["data_wait", "idle"], "input"),
        pytest.param("slow_data", TWO_REPLICAS, ["data_wait"], "input", marks=pytest.mark.slow),
        ("slow_sends", TWO_STAGES, ["idle", "communication"], None),
        ("slow_all_reduce", TWO_REPLICAS | {"sharded": False}, ["communication"], "links"),
        ("slow_reduce_scatter", TWO_REPLICAS | {"sharded": True}, ["communication"], "links"),
        pytest.param(
            "slow_tensor_sums",
            {"tensor": 2, "microbatches": 1},
            ["communication"],
            "links",
            marks=pytest.mark.slow,
        ),
        ("slow_saves", EVERY_STEP, ["checkpoint"], "checkpoints"),
        ("slow_evaluation", {"training": {"evalEverySteps": 1}}, [None], None),
    ],
    ids=str,
)
def test_a_delay_is_put_down_to_its_cause(entrypoint, pins, delayed, cause, tmp_path):
    assignment = harness.job(f"delays:{entrypoint}", **pins)
    plan = harness.plan_of(assignment)
    harness.train(assignment, tmp_path, plan)
    measured = stored(tmp_path)
    assert delayed_activities(measured) == [[activity] if activity else [] for activity in delayed]
    assert cause in (None, diagnosis.measured(plan, measured).cause)


def test_a_pipeline_is_measured_whole_and_across_a_resume(tmp_path):
    pins = {"stages": 2, "microbatches": 4, "schedule": "zero-bubble"}
    first, second = (
        harness.job("language_models:language_model", training={"steps": n}, **pins) for n in (2, 7)
    )
    plan, events = harness.plan_of(first), []
    harness.train(first, tmp_path, plan)
    local.train(second, plan, tmp_path, lambda _: None, events.append)
    measured, records = stored(tmp_path), harness.read_metrics(tmp_path)

    assert [event.step for event in events if isinstance(event, CheckpointSaved)] == [2, 7]
    assert measured in events
    assert (measured.step, measured.steps) == (7, 3)
    assert measured.losses == [(r["step"], pytest.approx(r["loss"], rel=1e-5)) for r in records]
    assert measured.samples_per_second == pytest.approx(8 / measured.step_seconds)
    # The three laps reach from within step 4 to within step 7.
    seconds = [record["seconds"] for record in records]
    assert sum(seconds[4:6]) < 3 * measured.step_seconds < sum(seconds[3:])
    assert 0 < measured.peak_flops_ratio < 1
    for stage, planned in zip(measured.stages, plan.stages, strict=True):
        labels = [span.label for span in stage.timeline if span.label not in ("data", "communication")]
        assert labels == [*planned.actions, "update"]


def test_a_slow_and_large_stage_shows_in_the_timeline_and_the_memory(tmp_path):
    assignment = harness.job("delays:heavy_passes", {"rank": 1}, **TWO_STAGES)
    plan = harness.plan_of(assignment)
    harness.train(assignment, tmp_path, plan)
    measured = stored(tmp_path)
    assert delayed_activities(measured) == [["idle"], ["compute"]]
    assert "unbalanced: stage 1" in diagnosis.measured(plan, measured).finding
    spans = {span.label: span for stage in measured.stages for span in stage.timeline}
    assert spans["0F0"].stop < 0.6 * DELAY < min(spans["1F0"].stop, spans["0B0"].start)
    assert measured.memory_bytes[0] < 0.5 * HEAVY_BYTES < 0.9 * HEAVY_BYTES < measured.memory_bytes[1]


def test_measurements_outlast_a_run_with_nothing_to_do_but_not_their_plan(tmp_path):
    assignment = harness.job("delays:quick", microbatches=1)
    harness.train(assignment, tmp_path)
    before = stored(tmp_path)
    harness.train(assignment, tmp_path)
    assert stored(tmp_path) == before
    harness.train(harness.job("delays:quick", microbatches=2), tmp_path)
    assert not (tmp_path / MEASUREMENTS_FILE).exists()


def test_a_long_run_keeps_a_short_even_loss_curve():
    curve = LossCurve()
    for step in range(1, 100_002):
        curve.add(step, step / 8)
    steps = [step for step, _ in curve.points]
    assert (steps[0], steps[-1]) == (1, 100_001)
    assert 200 <= len(steps) <= 401
    assert len({b - a for a, b in pairwise(steps[1:-1])}) == 1
    assert all(loss == pytest.approx(step / 8, rel=1e-5) for step, loss in curve.points)


def test_on_a_gpu_the_clock_waits_only_when_it_is_read(monkeypatch):
    stream, waits = SimpleNamespace(milliseconds=0), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, on):
            self.at = on.milliseconds

        def synchronize(self):
            waits.append(self.at)

        def elapsed_time(self, other):
            return other.at - self.at

    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch, "Event", Event)
    clock = ActivityClock(torch.device("cuda"))
    for _ in range(2):
        for batch in range(8):
            with clock.doing(Activity.COMPUTE, f"0F{batch}"):
                stream.milliseconds += 3
                with clock.doing(Activity.COMMUNICATION):
                    stream.milliseconds += 1
        segments = clock.take()
        assert sum(s.seconds for s in segments if s.label == "0F5") == pytest.approx(0.004)
        assert sum(s.seconds for s in segments if s.activity is Activity.COMPUTE) == pytest.approx(0.024)
    assert waits == [32, 64]


@pytest.mark.real_gpu
@gpus.in_process
def test_the_clock_times_kernels_and_not_their_calls():
    clock, matrix = ActivityClock(torch.device("cuda")), torch.ones(8192, 8192, device="cuda")
    matrix @ matrix
    with clock.doing(Activity.COMPUTE, "product"):
        matrix @ matrix
    with clock.doing(Activity.COMPUTE, "sum"):
        float(matrix[0, 0])  # The host waits here for the product.
    seconds = {segment.label: segment.seconds for segment in clock.take()}
    assert seconds["product"] > seconds["sum"]
