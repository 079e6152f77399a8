"""Renders one step, predicted and measured, as Chrome trace events, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from autostage.api.documents.measurements import COMMUNICATION, Span
from autostage.report.destination import TRACE
from autostage.report.inputs import ReportInputs
from autostage.report.spans import KINDS, kind_of, pass_of
from autostage.report.timelines import timelines_by_side


def render_trace(inputs: ReportInputs) -> str:
    sides = timelines_by_side(inputs)
    events, track = [], len(sides)  # Processes and threads take their ids from one range, as in Linux.
    for process, (side, timelines) in enumerate(sides.items(), start=1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": side}})
        for name, spans in _tracks(inputs, timelines):
            track += 1
            place = {"pid": process, "tid": track}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            events += (_event(span) | place for span in spans)
    return f'{TRACE}, "displayTimeUnit": "ms", "traceEvents": {json.dumps(events)}}}\n'


def _tracks(inputs: ReportInputs, timelines: list[list[Span]]) -> Iterator[tuple[str, list[Span]]]:
    """Communication has tracks of its own, because Perfetto drops a span that only partly covers another."""
    for index, (stage, spans) in enumerate(zip(inputs.plan.stages, timelines, strict=True)):
        yield f"stage {index}: {stage.layers}", [span for span in spans if span.label != COMMUNICATION]
        if waits := [span for span in spans if span.label == COMMUNICATION]:
            yield f"stage {index}: {COMMUNICATION}", waits


def _event(span: Span) -> dict[str, Any]:
    # Whole microseconds, or rounding could make a span end after the next has begun.
    start, stop = round(span.start * 1e6), round(span.stop * 1e6)
    event = {"ph": "X", "name": KINDS[kind_of(span.label)], "ts": start, "dur": max(stop - start, 0)}
    if one := pass_of(span.label):
        event["args"] = {"action": span.label, "chunk": one.chunk, "microbatch": one.microbatch}
    return event
