"""The steps' values in a pod's metrics."""

import re
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.reports import Progress
from autostage.runtime.reporting.prometheus import MOST_NAMES, PodMetrics
from tests.placement.builders import gpus, job, transformer
from tests.report.subjects import planned


def test_values_are_exported_under_any_name_within_the_limits_of_a_scrape():
    plan = planned(transformer(), gpus(1))
    metrics = PodMetrics(Assignment(name="job", spec=job(1, 32), plan=plan), 0)
    ours = {"learning_rate": 3e-4, "grad_norm": 2.0, "epoch": 0.5, "tokens_per_second": 9.0}
    odd = {'a"b}\n\\': 1.0, "é" * 300 + "1": 2.0, "é" * 300 + "2": 3.0}
    for step in range(1, 200):
        values = {"loss": 1.0, "seconds": 0.1, **ours, **odd, "accuracy": step, f"class_{step}": 0.0}
        metrics.progressed(Progress(attempt=1, step=step, loss=1, step_seconds=0.1, values=values))
    evaluation = {"eval_loss": 2.0, "eval_accuracy": 0.75}
    metrics.progressed(Progress(attempt=1, step=199, loss=1, step_seconds=0, eval_loss=2, values=evaluation))

    text = generate_latest(metrics.registry).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    plain = {sample.name.removeprefix("autostage_training_"): sample.value for sample in samples}
    named = {sample.labels["name"]: sample.value for sample in samples if "name" in sample.labels}
    assert ours.items() <= plain.items()
    assert (named["accuracy"], named["eval_accuracy"], named['a"b}\n\\']) == (199, 0.75, 1)
    assert sorted(value for name, value in named.items() if name.startswith("é")) == [2, 3]
    assert len(named) == MOST_NAMES + 1 and max(len(name.encode()) for name in named) <= 200
    manual = (Path(__file__).parents[3] / "docs/reference/metrics.md").read_text()
    names = {sample.name for sample in samples if not sample.name.endswith("_created")}
    assert names <= set(re.findall(r"autostage_\w+", manual))
