"""The predicted step against the simulator's, and the trace that is made of it."""

import json
from itertools import pairwise

import pytest

from autostage.api.documents.measurements import COMMUNICATION, UPDATE, Span
from autostage.report.inputs import ReportInputs
from autostage.report.timelines import predicted_timelines, unplaced_seconds
from autostage.report.trace import render_trace
from tests.placement.builders import gpus, towers, transformer
from tests.report.subjects import deep_plan, measurements_of, planned

MODEL = transformer(layers=8, width=1024, tokens=512)


@pytest.mark.parametrize(
    ("graph", "cluster", "pins"),
    [
        (MODEL, gpus(1, 1), {"stages": 2, "schedule": "1f1b"}),
        (MODEL, gpus(1, 1), {"stages": 2, "schedule": "gpipe"}),
        (MODEL, gpus(4), {"stages": 4, "schedule": "interleaved"}),
        (MODEL, gpus(1, 1), {"stages": 2, "schedule": "zero-bubble"}),
        (MODEL, gpus(1, 1), {"replicas": 2, "sharded": False}),
        (MODEL, gpus(2, 2), {"stages": 2, "replicas": 2, "sharded": True}),
        (towers(), gpus(2), {"stages": 2, "placer": "auto", "microbatches": 1}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_replay_ends_where_the_simulator_does(graph, cluster, pins):
    plan = planned(graph, cluster, **{"microbatches": 8, **pins})
    timelines = predicted_timelines(plan)
    for stage, spans in zip(plan.stages, timelines, strict=True):
        assert [span.label for span in spans if span.label not in (UPDATE, COMMUNICATION)] == stage.actions
        assert all(one.stop <= other.start for one, other in pairwise(spans))
    # The update is placed from the simulator's end, so the rest must reach it unaided.
    done = max(spans[-2].stop for spans in timelines)
    update = max(spans[-1].stop - spans[-1].start for spans in timelines)
    assert done + update == pytest.approx(plan.step_seconds, rel=1e-3)


def test_a_wait_for_a_shared_port_is_kept_before_the_update():
    plan = planned(MODEL, gpus(1, 1, 1), stages=3, microbatches=8, schedule="1f1b")
    timelines = predicted_timelines(plan)
    assert 0.01 < unplaced_seconds(timelines) / plan.step_seconds < 0.1
    assert max(spans[-1].stop for spans in timelines) == pytest.approx(plan.step_seconds)


def test_the_trace_has_both_steps_and_no_track_overlaps_itself():
    plan = deep_plan()
    measured = measurements_of(plan, data_wait_seconds=0.5)
    first = measured.stages[1].timeline[0]
    measured.stages[1].timeline.append(Span(COMMUNICATION, first.start - 0.001, first.start + 0.001))
    events = json.loads(render_trace(ReportInputs("deep", plan, measurements=measured)))["traceEvents"]

    sides = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    slices = [event for event in events if event["ph"] == "X"]
    for side, seconds in (("Predicted", plan.step_seconds), ("Measured", plan.step_seconds + 0.5)):
        own = [event for event in slices if event["pid"] == sides[side]]
        assert max(event["ts"] + event["dur"] for event in own) == pytest.approx(seconds * 1e6, abs=1)
        actions = [event["args"]["action"] for event in own if "args" in event]
        assert actions == [action for stage in plan.stages for action in stage.actions]
    for track in {event["tid"] for event in slices}:
        spans = sorted((event["ts"], event["dur"]) for event in slices if event["tid"] == track)
        assert all(start + length <= later for (start, length), (later, _) in pairwise(spans))
