"""`autostage status` and `logs` on real pods, for a user who has only the built-in `view` role."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from autostage.api.documents.measurements import Measurements, StageMeasurement
from autostage.api.documents.reports import Progress
from autostage.api.errors import UserError
from autostage.cli.cluster.job import open_cluster_job
from autostage.cli.main import app
from tests.operator.driving import Pool, await_phase
from tests.operator.fixtures import graph, manifest, template

CAUSE = r"sample [/red] 7 is \x1b[2Jcorrupt"
BAR = r"100% red [/bold] \x1b]0;title\x07"


@pytest.fixture(scope="module")
def inside(cluster):
    with cluster.fresh_namespace() as found:
        found.config_map("code", {"sitecustomize.py": Path(__file__).with_name("actor.py").read_text()})
        found.kubectl(
            "create",
            "rolebinding",
            "ada",
            "--clusterrole=view",
            f"--serviceaccount={found.namespace}:default",
        )
        yield found


@pytest.fixture(scope="module")
def kubeconfig(inside, tmp_path_factory):
    config = yaml.safe_load(inside.kubectl("config", "view", "--minify", "--flatten"))
    config["users"][0]["user"] = {"token": inside.kubectl("create", "token", "default").strip()}
    config["contexts"][0]["context"]["namespace"] = inside.namespace
    path = tmp_path_factory.mktemp("viewer") / "kubeconfig"
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(autouse=True)
def as_viewer(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.setenv("COLUMNS", "200")


def autostage(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and "\x1b" not in result.output, result.output
    return result.output


def status(name):
    return " ".join(autostage("status", name).split())


def said(output, source):
    return [line.partition(" ")[2] for line in output.splitlines() if line.startswith(f"[{source}] ")]


def acted(name, pod=None, **variables):
    env = [{"name": key, "value": value} for key, value in {"PYTHONPATH": "/code", **variables}.items()]
    return manifest(
        name,
        code={"configMap": "code"},
        training={"steps": 1000, "globalBatchSize": 8},
        devices={"type": "cpu", "min": 2},
        parallelism={"stages": 2, "podLayout": "PerStage"},
        template=template({"env": env}, **(pod or {})),
        backoffLimit=1,
    )


def report_slow_input(pods, name):
    times = {"compute_seconds": 0.2, "communication_seconds": 0.1}
    measurements = Measurements(
        fingerprint=graph().fingerprint,
        attempt=1,
        step=250,
        steps=5,
        step_seconds=2,
        samples_per_second=4,
        stages=[
            StageMeasurement(**times, idle_seconds=0.2, data_wait_seconds=1.5),
            StageMeasurement(**times, idle_seconds=1.7, data_wait_seconds=0),
        ],
        memory_bytes=[2**30, 3 * 2**30],
    )
    progress = Progress(attempt=1, step=250, loss=1.25, step_seconds=2)
    pods.report(name, progress=progress.model_dump_json(), measurements=measurements.pack())
    pods.cluster.wait(lambda: "progress" in pods.cluster.get("apj", name)["status"], "progress")


def check_while_training(pods):
    first = await_phase(pods.cluster, "play", "Running")["status"]["plan"]["pods"]
    assert "(predicted)." in status("play") and "as predicted" in status("play")
    report_slow_input(pods, "play")
    shown = status("apj/play")
    for words in (
        "play: Running",
        "step 250 of 1,000 (25%), loss 1.25",
        "Time left about 25 min 0 s",
        "Bottleneck input (measured)",
        "200 ms 100 ms 1.70 s 0 ms 3.0 GiB",
        *(f"{pod['name']} {pod['stage']} 1 {pod['node']} Running" for pod in first),
    ):
        assert words in shown
    assert open_cluster_job("play").graph() == graph()

    pods.cluster.wait(lambda: autostage("logs", "play").count(BAR) == 2, "both stages to speak")
    assert said(autostage("logs", "play", "--tail=2"), "a1-stage0") == ["line 2", BAR]
    assert autostage("logs", "play", "--tail=0") == ""
    times = [line.split()[1] for line in autostage("logs", "play", "--timestamps").splitlines()]
    assert len(times) >= 8 and times == sorted(times)


def check_after_a_restart(inside):
    await_phase(inside, "play", "Running", attempt=2)
    shown = status("play")
    assert "Restarts 1 (1 failure; backoffLimit is 1)" in shown
    assert "Last failure UserCodeError" in shown and CAUSE in shown
    assert "(measured)" not in shown and open_cluster_job("play").measurements() is None


def check_after_the_end(inside):
    culprit = await_phase(inside, "play", "Failed")["status"]["lastFailure"]["pod"]
    assert "Why it failed BackoffLimitExceeded" in status("play")
    lines = autostage("logs", "play").splitlines()
    assert lines[0].startswith("[job] UserCodeError") and CAUSE in lines[0]
    assert lines[1:6] == [f"[a2-stage1] {text}" for text in ("line 0", "line 1", "line 2", BAR, CAUSE)]
    assert lines[-1] == "[a2-stage0] lost stage 1"

    inside.kubectl("delete", "pod", culprit)
    output = autostage("logs", "play")
    assert CAUSE in said(output, "job")[0] and f"{culprit} is gone" in said(output, "job")[1]
    assert any("a1-stage1); trying again" in event for event in said(output, "event"))


def test_a_job_that_trains_restarts_and_fails(inside):
    cues, pods, job = inside.claim("runs"), Pool(inside, "", []), acted("play")
    job["spec"]["output"] = {"claimName": "runs"}
    inside.apply(job)
    command = [sys.executable, "-m", "autostage.cli", "logs", "play", "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
        try:
            assert following.stdout.readline() == "[trace] tracing\n"
            pods.report("play", graph=graph().pack())
            check_while_training(pods)
            (cues / "a1").touch()
            check_after_a_restart(inside)
            (cues / "a2").touch()
            await_phase(inside, "play", "Failed")
            followed = following.communicate(timeout=60)[0]
        finally:
            following.kill()
    assert following.returncode == 0
    for attempt in ("a1", "a2"):
        assert said(followed, f"{attempt}-stage1") == ["line 0", "line 1", "line 2", BAR, CAUSE]
    assert [line.split()[0] for line in said(followed, "job")] == ["UserCodeError"] * 2
    check_after_the_end(inside)


def test_jobs_that_never_train(inside):
    fetch = {"name": "fetch", "image": "fetch", "command": ["sh", "-c", "echo no such bucket; exit 3"]}
    inside.apply(
        acted("typo", BROKEN="yes"),
        acted("unready", {"initContainers": [fetch]}),
        manifest("lacking", code={"configMap": "absent"}),
    )
    await_phase(inside, "lacking", "Waiting")
    assert "Why it waits ConfigMapNotFound" in status("lacking")
    assert "no pod has a log; job lacking is Waiting" in autostage("logs", "lacking")
    job = open_cluster_job("lacking")
    assert (job.spec.code.config_map, job.plan(), job.graph(), job.measurements()) == ("absent", *[None] * 3)

    await_phase(inside, "typo", "Failed")
    assert said(autostage("logs", "typo", "--follow"), "trace") == ["tracing", "no module named trian"]
    await_phase(inside, "unready", "Failed")
    assert said(autostage("logs", "unready"), "trace-1/fetch") == ["no such bucket"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nosuch"], "there is no job nosuch in namespace test-"),
        (["job", "-n", "default"], "the `view` role"),
    ],
)
def test_a_job_that_cannot_be_seen(arguments, words):
    with pytest.raises(UserError, match=words):
        autostage("status", *arguments)
