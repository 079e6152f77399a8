"""`autostage report`: its sources, damaged ones included, and the files that it may replace."""

import contextlib
import json
from math import nan
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from autostage.api.documents.output_files import GRAPH_FILE, MEASUREMENTS_FILE, METRICS_FILE, PLAN_FILE
from autostage.api.errors import UserError
from autostage.cli.cluster import job as cluster
from autostage.cli.main import app
from autostage.report.figures.bottleneck import bottleneck_figure
from autostage.report.figures.loss import loss_figure
from autostage.report.files import read_folder
from autostage.report.history import History
from autostage.report.inputs import ReportInputs
from tests.operator import fixtures
from tests.placement.builders import gpus, transformer
from tests.report.subjects import DEEP, deep_plan, measurements_of, planned, write_folder
from tests.runtime import harness


@pytest.fixture
def report(tmp_path):
    def run(*arguments, output="page.html"):
        with contextlib.chdir(tmp_path):
            words = ["report", *map(str, arguments), "--output", output]
            return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize(
    ("entrypoint", "cause", "words"),
    [
        ("slow_data", "input", "The data set is slow"),
        ("lopsided", "idle stages", "The stages are unbalanced"),
    ],
)
def test_a_real_run_has_its_bottleneck_named(entrypoint, cause, words, report, tmp_path):
    assignment = harness.job("regressions:regression", stages=2, microbatches=2, training={"steps": 4})
    assignment.spec.entrypoint = f"tests.report.bottlenecks:{entrypoint}"
    harness.train(assignment, tmp_path / "run")
    assert report("run").startswith(f"Bottleneck (measured): {cause}. {words}")
    page = (tmp_path / "page.html").read_text()
    assert words in page
    assert 'class="timeline measured"' in page


def test_a_manifest_is_planned_for_a_cluster(report, tmp_path):
    spec = {"entrypoint": "tests.report.bottlenecks:lopsided", "training": {"steps": 1, "globalBatchSize": 8}}
    (tmp_path / "tests").symlink_to(harness.ROOT / "tests")
    (tmp_path / "job.json").write_text(json.dumps(fixtures.manifest("on-gpus", **spec, devices={"min": 2})))
    node = {"apiVersion": "v1", "kind": "Node", **fixtures.node("big-machine", gpus=2)}
    (tmp_path / "nodes.yaml").write_text(yaml.safe_dump(node))
    harness.start(fixtures.spec_of())
    assert report("job.json", "--cluster", "nodes.yaml").startswith("Bottleneck (predicted)")
    page = (tmp_path / "page.html").read_text()
    assert all(word in page for word in ("<h1>on-gpus<", "big-machine", "mse_loss"))


def test_a_job_in_a_cluster_has_its_losses_from_its_measurements(report, tmp_path, monkeypatch):
    plan, asked = deep_plan(), []
    measured = measurements_of(plan, losses=[(1, 4.0), (30, 1.75)])
    job = SimpleNamespace(
        name="gpt", namespace="lab", plan=lambda: plan, graph=lambda: DEEP, measurements=lambda: measured
    )
    monkeypatch.setattr(cluster, "open_cluster_job", lambda *where: asked.append(where) or job)
    assert report("--job", "gpt", "-n", "lab").startswith("Bottleneck (measured)")
    assert asked == [("gpt", "lab", None)]
    assert "1.75 at step 30" in (tmp_path / "page.html").read_text()
    job.plan = lambda: None
    with pytest.raises(UserError, match="no plan yet"):
        report("--job", "gpt")


def test_only_an_earlier_report_is_replaced(report, tmp_path):
    write_folder(tmp_path, deep_plan())
    stored = (tmp_path / PLAN_FILE).read_text()
    for _ in range(2):
        report(PLAN_FILE, "--trace", "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for output, trace in ((PLAN_FILE, "trace.json"), ("new.html", PLAN_FILE), ("trace.json", "new.json")):
        with pytest.raises(UserError, match="is not an earlier report"):
            report(PLAN_FILE, "--trace", trace, output=output)
    assert (tmp_path / PLAN_FILE).read_text() == stored
    assert not list(tmp_path.glob("new.*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a SOURCE"),
        (["run", "--job", "gpt"], "either a SOURCE"),
        (["run", "-n", "lab"], "add --job"),
        (["gpt"], "no such file or folder"),
        (["."], "holds no plan.json"),
        (["run", "--cluster", "nodes.yaml"], "is for planning a manifest"),
        (["run", "--trace", "page.html"], "the same file"),
        (["run", "--trace", "nowhere/trace.json"], "there is no folder"),
        (["run", "--trace", "run"], "is a folder"),
        ([f"run/{GRAPH_FILE}"], "not a readable plan .placer: Field required"),
        (["torn.json"], "not valid JSON"),
        (["edited.json"], "do not hold each rank once"),
    ],
    ids=str,
)
def test_a_mistake_is_named(arguments, words, report, tmp_path):
    plan = deep_plan()
    write_folder(tmp_path / "run", plan, DEEP)
    (tmp_path / "torn.json").write_text(plan.model_dump_json()[:100])
    (tmp_path / "edited.json").write_text(plan.model_copy(update={"replicas": 3}).model_dump_json())
    with pytest.raises(UserError, match=words):
        report(*arguments)
    assert not (tmp_path / "page.html").exists()


@pytest.mark.parametrize(
    "pins",
    [{"stages": 2, "replicas": 4}, {"replicas": 1}, {"microbatches": 4}, {"microbatches": 16}, {}],
    ids=str,
)
def test_measurements_of_another_plan_are_left_out(pins, report, tmp_path):
    plan, graph = deep_plan(), transformer(fingerprint="test" if pins else "other")
    same = {"stages": 4, "replicas": 2, "microbatches": 8, "schedule": "1f1b"}
    other = planned(graph, gpus(8), **same | pins)
    subject = read_folder(write_folder(tmp_path, plan, graph, measurements_of(other, data_wait_seconds=9)))
    assert (subject.graph, subject.measurements, len(subject.notices)) == (None, None, 2)
    assert report(tmp_path).startswith("Bottleneck (predicted)")


def test_devices_much_slower_than_predicted_are_pointed_out():
    plan = deep_plan()
    subject = ReportInputs("slow", plan, measurements=measurements_of(plan, data_wait_seconds=100))
    assert not bottleneck_figure(subject).slowdown_warning
    for stage in subject.measurements.stages:
        stage.compute_seconds *= 3
    assert "3.0 times as long" in bottleneck_figure(subject).slowdown_warning


def test_damaged_files_are_left_out_with_a_notice(tmp_path):
    write_folder(tmp_path, deep_plan(), losses=[3, nan])
    (tmp_path / GRAPH_FILE).write_text('{"version": 99}')
    (tmp_path / MEASUREMENTS_FILE).write_bytes(b"\xff")
    with (tmp_path / METRICS_FILE).open("ab") as file:
        file.write(b'\x00\xff\n{"step": 3, "loss": 2, "eval_loss": 2.5}\n{"step": 4, "loss": 0.')
    subject = read_folder(tmp_path)
    evaluated = subject.history.values["eval_loss"]
    assert (list(subject.history.loss.steps), list(evaluated.steps), evaluated.at(3)) == ([1, 2, 3], [3], 2.5)
    assert [notice.split()[0] for notice in subject.notices] == [GRAPH_FILE, MEASUREMENTS_FILE, "1"]


def test_a_million_steps_keep_their_one_spike():
    history = History.of_losses([(step, 1 + (step == 654_321)) for step in range(1, 10**6 + 1)])
    figure = loss_figure(history, 1080)
    assert len(figure.line + figure.band) < 20_000
    highest = min(float(stroke.partition("V")[2]) for stroke in figure.band.split("M")[1:])
    assert highest == pytest.approx(next(tick.at for tick in figure.y_ticks if tick.text == "2"), abs=0.1)
