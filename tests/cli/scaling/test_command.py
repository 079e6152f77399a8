"""`autostage scale`, with the real tracer, planner and ranks."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
from matplotlib.image import imread
from typer.main import get_command

from autostage.api.errors import UserError
from autostage.api.manifests.reading import read_manifest
from autostage.cli.main import app
from autostage.cli.scaling import hardware
from autostage.runtime import local
from autostage.runtime.launcher import launcher
from tests.operator.fixtures import manifest
from tests.runtime import harness

EXAMPLES = harness.ROOT / "manifests" / "scaling"
NODES = EXAMPLES / "nodes.yaml"


def scale(*arguments):
    get_command(app).main(["scale", *map(str, arguments)], standalone_mode=False)


def rows_in(folder):
    with (folder / "scaling.csv").open() as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture
def job(tmp_path):
    def write(device="cpu", entrypoint="small_jobs:job", **spec):
        shutil.copy(Path(__file__).with_name("small_jobs.py"), tmp_path)
        path = tmp_path / "job.yaml"
        path.write_text(json.dumps(manifest(entrypoint=entrypoint, devices={"type": device}, **spec)))
        return path

    return write


@pytest.fixture
def traces(monkeypatch):
    """Also starts the fork server that the other tests share."""
    harness.start(harness.job("zoo:any").spec)
    traced, trace = [], launcher.trace
    monkeypatch.setattr(launcher, "trace", lambda job: traced.append(job.spec) or trace(job))
    return traced


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("autostage.report.scaling.plots.write_plots", lambda study, folder: [])


def test_a_prediction_names_slow_data_and_survives_bad_points(job, traces, tmp_path, capsys):
    sizes = "width,delay=[4096,0],[4096,0.1],[1e6,0],[$^$,0]"
    path = job("gpu", parallelism={"stages": 1, "tensor": 1})
    scale(path, "--cluster", NODES, "--devices", "1,2", "--param", sizes, "--output", tmp_path)

    rows = rows_in(tmp_path)
    fast, slow, huge, broken = (rows[start : start + 3] for start in range(0, 12, 3))
    assert len(traces) == 4
    assert set(column(rows, "mode")) == {"predicted"}
    assert [(row["global_batch_size"], row["devices"]) for row in fast] == [
        ("8", "1"),
        ("8", "2"),
        ("16", "2"),
    ]
    assert column(fast, "bottleneck") == ["compute"] * 3
    assert column(slow, "bottleneck") == ["input"] * 3
    assert column(huge, "bottleneck") == column(huge, "status") == ["memory"] * 3
    assert column(broken, "status") == ["failed"] * 3
    assert "small_jobs.py" in broken[0]["remark"]

    step_seconds = float(fast[0]["step_seconds"])
    flops, a100 = 3 * 2 * 8 * 2048 * 4096**2, 19.5e12
    assert float(fast[0]["peak_flops_ratio"]) == pytest.approx(flops / step_seconds / a100, rel=0.02)
    assert float(fast[0]["epoch_seconds"]) == pytest.approx(1000 / 8 * step_seconds, rel=1e-4)
    assert float(slow[0]["step_seconds"]) >= 8 * 0.1  # A GPU rank loads ahead.

    printed = capsys.readouterr().out
    assert printed.startswith("job: predicted for nodes.yaml (32 x NVIDIA-A100")
    assert printed.count("Recommended for batch 8: 2 GPUs") == 2
    assert printed.count("The data set is slow") == 1
    for name in ("scaling.png", "peak.png", "bottlenecks.png"):
        assert imread(tmp_path / name).std() > 0


@pytest.mark.slow
def test_a_measurement_names_slow_data(job, traces, no_plots, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: [0])
    arguments = ["--measure", "--steps", 4, "--devices", "1,2", "--no-weak", "--param", "delay=0,0.25"]
    path = job(training={"steps": 1000, "globalBatchSize": 2}, parallelism={"stages": 1, "microbatches": 1})
    scale(path, *arguments, "--output", tmp_path / "study")

    rows = rows_in(tmp_path / "study")
    assert set(column(rows, "mode")) == {"measured"}
    assert [cause == "input" for cause in column(rows, "bottleneck")] == [False, False, True, True]
    assert float(rows[2]["step_seconds"]) >= 2 * 0.25
    assert column(rows, "oversubscribed") == ["false", "true"] * 2
    assert column(rows, "recommended") == ["true", "false"] * 2
    assert "More ranks than cores" in capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} == {"job.yaml", "small_jobs.py", "study"}


@pytest.mark.parametrize("moment", ["planning", "the end of a child"])
def test_an_interrupt_keeps_the_finished_points(job, traces, no_plots, tmp_path, capsys, monkeypatch, moment):
    def interrupt(self, spec):
        if moment == "planning" and spec.max_devices == 2:
            signal.raise_signal(signal.SIGINT)
        elif moment != "planning":
            with launcher._on_stop_signals(lambda: None):
                signal.raise_signal(signal.SIGINT)
        return False

    monkeypatch.setattr(hardware.SavedCluster, "is_oversubscribed", interrupt)
    with pytest.raises(UserError, match="Stopped after 1 of 3 points"):
        scale(job("gpu"), "--cluster", NODES, "--devices", "1,2", "--samples", "80,8e3", "--output", tmp_path)
    few, many = rows_in(tmp_path)
    assert float(many["epoch_seconds"]) == pytest.approx(100 * float(few["epoch_seconds"]), rel=1e-4)
    assert "Recommended for batch 8: 1 GPU" in capsys.readouterr().out


def test_a_model_that_fixes_its_batch_size_is_traced_for_each_point(job, traces):
    scale(job("gpu", "small_jobs:rigid"), "--cluster", NODES, "--devices", 1, "--batch", "8,12")
    assert [spec.training.global_batch_size for spec in traces] == [8, 12]


def test_an_unknown_param_ends_the_study(job, traces):
    with pytest.raises(UserError, match="it takes width, rows"):
        scale(job(), "--param", "wdth=1,2")
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--devices", "0,2"], "0 is not a whole number"),
        (["--batch", "2.5"], "2.5 is not a whole number"),
        (["--devices", "1,3"], "multiple of 2 devices"),
        (["--measure", "--cluster", NODES], "leave one of them out"),
        (["--values", NODES], "add --cluster"),
        (["--steps", 5], "add --measure"),
        (["--min-efficiency", 70], "write 0.7"),
        (["--output", NODES], "cannot be written"),
    ],
)
def test_a_mistake_is_refused_before_any_trace(job, monkeypatch, arguments, words):
    monkeypatch.setattr(local, "start", lambda spec: None)
    monkeypatch.delattr(launcher, "call")
    with pytest.raises(UserError, match=words):
        scale(job(parallelism={"stages": 2}), *arguments)


@pytest.mark.parametrize(("name", "size", "growth"), [("gpt", "context=31,63", 2), ("cnn3d", "edge=8,16", 8)])
@pytest.mark.quick_cases(1)
def test_the_examples_scale_their_samples(traces, no_plots, tmp_path, name, size, growth):
    large, small = (EXAMPLES / f"{name}{ending}.yaml" for ending in ("", "-cpu"))
    assert read_manifest(large).job.spec.params.keys() == read_manifest(small).job.spec.params.keys()
    scale(small, "--devices", 1, "--param", size, "--output", tmp_path)
    before, after = rows_in(tmp_path)
    assert int(after["sample_bytes"]) == pytest.approx(growth * int(before["sample_bytes"]), rel=0.01)
    assert float(after["step_seconds"]) > 0
