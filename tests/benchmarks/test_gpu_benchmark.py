"""The steps of `make test-gpu`, with small models and without the libraries of the operator."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu import comparison, gpu_tests
from benchmarks.gpu.cases import FULL_SIZE, GB, SMALL
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.processes import ROOT
from benchmarks.gpu.report import Report

UNNEEDED = (
    "aiohttp cryptography hypothesis kopf kubernetes matplotlib playwright prometheus_client torch_geometric"
)


@pytest.fixture
def lean_environment(tmp_path):
    for name in UNNEEDED.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} here', name='{name}')")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("models", ["llama", pytest.param("vit resnet", marks=pytest.mark.slow)])
def test_a_failed_test_is_reported_and_the_comparison_goes_on(models, tmp_path, lean_environment):
    (tests := tmp_path / "test_two.py").write_text(
        "import pytest\n@pytest.mark.gpu\n@pytest.mark.parametrize('ok', [0, 1])\ndef test(ok): assert ok"
    )
    options = f"GPU_ARGS=--stand-in --output {tmp_path} --tests {tests} --models {models}"
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", options]
    done = subprocess.run(command, cwd=ROOT, env=lean_environment, capture_output=True, text=True)
    assert done.returncode and "Traceback" not in done.stderr, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["tests"]["passed"], report["failures"]) == (1, ["test test_two.test[0]"])
    eager = [row for row in report["comparisons"] if row["mode"] == "eager"]
    assert [row["model"] for row in eager] == models.split()
    for row in eager:
        assert all(row.values()), row
        assert row["allocated_bytes"] == pytest.approx(row["by_hand_allocated_bytes"], rel=0.5)
        assert f"| {row['model']} | eager | 4 | {row['step_seconds'] * 1000:.1f} |" in done.stdout
    assert (tmp_path / "report.md").read_text() in done.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_each_technique_is_compared_with_the_job_without_it(tmp_path, lean_environment):
    (tests := tmp_path / "test_one.py").write_text("import pytest\n@pytest.mark.gpu\ndef test(): pass")
    options = f"GPU_ARGS=--stand-in --output {tmp_path} --tests {tests} --models techniques"
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", options]
    done = subprocess.run(command, cwd=ROOT, env=lean_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    rows = {row["technique"]: row for row in report["technique_comparisons"]}
    for name in ("fused loss", "recomputing elementwise ops", "recomputing all ops", "offload"):
        assert all(rows[name].values()), rows[name]
    assert rows["offload"]["memory_ratio"] < 1
    assert len(report["kernels"]) == 2 and all(row["speed_ratio"] > 0 for row in report["kernels"])


@pytest.mark.slow
def test_the_gpu_tests_import_none_of_the_operators_libraries(lean_environment):
    plugins = ["-p", "no:xdist", "-p", "no:timeout", "-p", "no:hypothesispytest"]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *plugins, *gpu_tests.marked_files()]
    done = subprocess.run(command, cwd=ROOT, env=lean_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("seconds", "words"), [(60, "RuntimeError: broken"), (0, "out of time")])
def test_a_contender_that_fails_is_named(seconds, words, tmp_path):
    (tmp_path / "psutil.py").write_text("raise RuntimeError('broken')")
    machine = Machine("card", 1, 80 * GB, "3", "2", "13", missing_for_compile="a compiler")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    runs = comparison.compare({"vit": SMALL["vit"]}, machine, tmp_path, seconds, environment)
    text = Report(machine, runs=runs).markdown()
    assert f"- vit, eager, autostage: {words}" in text and f"- vit, eager, by hand: {words}" in text
    assert "- vit, compiled: torch.compile needs a compiler" in text


def test_a_smaller_card_gets_a_smaller_batch():
    assert [FULL_SIZE["llama"].batch_within(size * GB) for size in (20, 26, 80)] == [1, 2, 4]
