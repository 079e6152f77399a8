"""`autostage run`, `plan` and `verify`, as a user types them."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from autostage.api.documents.plan import Plan
from tests.runtime import harness

OWN_MODEL = harness.ROOT / "manifests" / "examples" / "own-model.yaml"
COMMAND = [sys.executable, "-m", "autostage.cli"]
CODE = """
import torch
from torch import nn
from autostage.runtime import Training

print("a library's chatter")

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()

class DoubledOnRanks(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * (1 + torch.distributed.is_initialized()))

def faulty_loss(net, x):
    return DoubledOnRanks.apply(nn.Sequential.forward(net, x)).square().mean()

def job(width=8, lr=0.1, faulty=False):
    return Training(
        lambda: Net(nn.Linear(4, width), nn.Dropout(0.5), nn.Linear(width, width), nn.Linear(width, 4)),
        torch.randn(32, 4),
        lambda named: torch.optim.SGD(named, lr),
        loss=faulty_loss if faulty else None,
    )

def broken():
    return {}["data"]
"""


def autostage(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def manifest(tmp_path):
    def write(**changes):
        spec = {
            "entrypoint": "train:job",
            "training": {"steps": 3, "globalBatchSize": 8},
            "devices": {"type": "cpu", "min": 2},
            "parallelism": {"stages": 2, "microbatches": 2},
        }
        header = {
            "apiVersion": "autostage.dev/v1alpha1",
            "kind": "AutoParallelJob",
            "metadata": {"name": "job"},
        }
        (tmp_path / "train.py").write_text(CODE)
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({**header, "spec": spec | changes}))
        return tmp_path / "job.yaml"

    return write


@pytest.mark.slow
def test_run_trains_the_example_whose_code_is_in_its_config_map(tmp_path):
    result = autostage("run", OWN_MODEL, "--output", tmp_path / "my run")
    assert result.stdout == f"The model is in {tmp_path}/my run/model\n", result.stderr
    assert "Plan: 2 stages" in result.stderr
    assert "Warning" not in result.stderr
    records = harness.read_metrics(tmp_path / "my run")
    assert [record["step"] for record in records] == list(range(1, 201))
    assert records[-1]["loss"] < records[0]["loss"] / 2
    plan = Plan.from_json((tmp_path / "my run" / "plan.json").read_text())
    assert (len(plan.stages), plan.measured) == (2, True)


def test_plan_for_a_saved_cluster_prints_json_alone(manifest, tmp_path):
    def node(name, **spec):
        labels = {"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gpu.memory": "23034"}
        status = {
            "allocatable": {"nvidia.com/gpu": "1", "cpu": "8", "memory": "32Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}

    nodes = tmp_path / "nodes.yaml"
    nodes.write_text(
        yaml.safe_dump({"kind": "List", "items": [node("a", unschedulable=True), node("b"), node("c")]})
    )
    result = autostage("plan", manifest(devices={"min": 2}), "--cluster", nodes, "-o", "json")
    plan = json.loads(result.stdout)
    assert sorted(stage["nodes"] for stage in plan["stages"]) == [["b"], ["c"]]
    assert plan["placer"] == "dp"
    assert plan["stepSeconds"] > 0
    assert all(stage["peakMemoryBytes"] > 0 for stage in plan["stages"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"trainig": {}}, ["spec.trainig", "training"]),
        ({"training": {"steps": 0, "globalBatchSize": 8}}, ["spec.training.steps"]),
        ({"training": {"steps": 3, "globalBatchSize": 7}}, ["globalBatchSize 7", "use 6 or 8"]),
        ({"entrypoint": "trian:job"}, ["no module 'trian'"]),
        ({"params": {"wdith": 3}}, ["wdith", "it takes width, lr"]),
        ({"entrypoint": "train:broken"}, ["train.py:", "KeyError: 'data'"]),
        ({"params": {"width": 10**6}}, ["memory", "TiB"]),
    ],
    ids=["misspelt", "bad value", "indivisible", "no module", "bad params", "exception", "cannot fit"],
)
@pytest.mark.quick_cases(4)
def test_a_mistake_gives_one_clear_message(changes, words, manifest, tmp_path):
    result = autostage("run", manifest(**changes), "--output", tmp_path / "out")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("error: ") == 1
    assert all(word in result.stderr.split("error: ")[1] for word in words), result.stderr
    assert "Traceback" not in result.stderr
    assert "/autostage/" not in result.stderr


@pytest.mark.parametrize(("faulty", "verdict"), [(False, "matches"), (True, "DOES NOT match")])
@pytest.mark.quick_cases(1)
def test_verify_tells_a_faithful_split_from_one_that_is_not(faulty, verdict, manifest):
    # A batch is not divided under a function that is not known to keep samples apart.
    whole = {"parallelism": {"stages": 2}} if faulty else {}
    result = autostage("verify", manifest(params={"faulty": faulty}, **whole))
    assert f"The split {verdict} plain PyTorch" in result.stdout, result.stderr
    assert result.returncode == faulty


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
@pytest.mark.quick_cases(1)
def test_a_signal_leaves_no_process_and_a_second_run_is_kept_out(number, manifest, tmp_path):
    arguments = [
        "run",
        manifest(training={"steps": 10**6, "globalBatchSize": 8, "loaderWorkers": 1}),
        "--output",
        tmp_path / "out",
        "--no-measure",
    ]
    run = psutil.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    try:
        assert any(line.startswith("step 1/") for line in run.stderr)
        assert "another run is writing" in autostage(*arguments).stderr
        family = run.children(recursive=True)
        for process in [run, *family] if number == signal.SIGINT else [run]:  # A terminal signals them all.
            process.send_signal(number)
        errors = run.communicate(timeout=60)[1]
    finally:
        if run.poll() is None:
            run.kill()
    deadline = time.monotonic() + 30
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    if number == signal.SIGINT:
        step = harness.read_metrics(tmp_path / "out")[-1]["step"]
        assert f"stopped after step {step}; its checkpoint is saved" in errors
        assert "Traceback" not in errors
        assert not (tmp_path / "out" / "profile.json").exists()
        assert (tmp_path / "out" / "checkpoints" / f"step-{step:08d}").is_dir()
