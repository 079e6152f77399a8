"""Plans, graphs and runs for the report's tests."""

import json
from functools import cache

from autostage import placement
from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.api.documents.measurements import DATA, Measurements, Span, StageMeasurement
from autostage.api.documents.output_files import GRAPH_FILE, MEASUREMENTS_FILE, METRICS_FILE, PLAN_FILE
from autostage.report.timelines import predicted_timelines
from tests.placement.builders import gpus, job, node, transformer

DEEP = transformer(layers=80, width=2048, tokens=1024)


def planned(graph, cluster, batch=32, **pins):
    pins = {"stages": 1, "replicas": 1, "tensor": 1, "placer": "dp", **pins}
    return placement.plan(
        graph, cluster, job(pins["stages"] * pins["replicas"] * pins["tensor"], batch, **pins)
    )


@cache
def _deep_plan():
    racks = [node(f"gpu-{i}", 2, zone="a", switches=["spine", f"rack-{i // 2}"]) for i in range(4)]
    return planned(DEEP, gpus(*racks), stages=4, replicas=2, microbatches=8, schedule="1f1b")


def deep_plan():
    """Four stages of two replicas, a node each, in two racks."""
    return _deep_plan().model_copy(deep=True)


def inception(blocks=3, branches=4, depth=2):
    """No two blocks are of one size."""
    ops, parameters = [Op(name="image", kind="input", cut_after=True)], []

    def add(kind, module, inputs, elements=0):
        held = [len(parameters)] * bool(elements)
        parameters.extend(Parameter(name=module, elements=elements, size_bytes=4 * elements) for _ in held)
        work = {
            "flops": (0, 10**4 * elements),
            "output_bytes": (0, 1000),
            "needs_grad": True,
            "cut_after": True,
        }
        ops.append(Op(name=f"op{len(ops)}", kind=kind, module=module, inputs=inputs, parameters=held, **work))
        return len(ops) - 1

    value = 0
    for block in range(blocks):
        ends = [value] * branches
        for branch in range(branches):
            for layer in range(depth):
                name, size = f"mixed{block}.branch{branch}.{layer}", 10**5 + 100 * block + layer
                ends[branch] = add(
                    "relu", f"{name}.act", [add("conv2d", f"{name}.conv", [ends[branch]], size)]
                )
        value = add("cat", f"mixed{block}", ends)
    add("cross_entropy_loss", "", [add("linear", "head", [value], 1000), 0])
    return Graph(fingerprint="inception", ops=ops, parameters=parameters)


def measurements_of(plan, data_wait_seconds=0.0, **fields):
    """A run that went as predicted, once its data had come."""
    step_seconds, stages = plan.step_seconds + data_wait_seconds, []
    for index, (stage, spans) in enumerate(zip(plan.stages, predicted_timelines(plan), strict=True)):
        wait = data_wait_seconds * (index == 0)
        late = [
            Span(label, start + data_wait_seconds, stop + data_wait_seconds) for label, start, stop in spans
        ]
        stages.append(
            StageMeasurement(
                compute_seconds=stage.busy_seconds,
                communication_seconds=0,
                idle_seconds=max(step_seconds - stage.busy_seconds - wait, 0),
                data_wait_seconds=wait,
                timeline=[Span(DATA, 0, wait)] * bool(wait) + late,
            )
        )
    usual = {
        "fingerprint": plan.fingerprint,
        "attempt": 1,
        "step": 30,
        "steps": 10,
        "step_seconds": step_seconds,
        "samples_per_second": sum(plan.pass_sizes) / step_seconds,
        "stages": stages,
        "memory_bytes": [(rank + 1) * 2**30 for rank in range(plan.devices)],
    }
    return Measurements(**usual | fields)


def write_folder(folder, plan, graph=None, measurements=None, losses=(), seconds=0.1):
    folder.mkdir(exist_ok=True)
    for name, document in ((PLAN_FILE, plan), (GRAPH_FILE, graph), (MEASUREMENTS_FILE, measurements)):
        if document:
            (folder / name).write_text(document.model_dump_json())
    records = ({"step": step, "loss": loss, "seconds": seconds} for step, loss in enumerate(losses, start=1))
    (folder / METRICS_FILE).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return folder
