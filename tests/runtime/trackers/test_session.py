"""`training.logTo` across attempts, read back with the trackers' own libraries."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec, TrackerName
from autostage.runtime.trackers import session, table
from autostage.runtime.trackers.folder import tracker_folders
from autostage.runtime.trackers.redaction import HIDDEN, redacted
from autostage.runtime.trackers.session import Trackers, require_installed
from tests.runtime.trackers.readers import (
    data_server,
    mlflow_runs,
    served_values,
    tensorboard_values,
    wandb_runs,
)

ALL = ["tensorboard", "wandb", "mlflow"]
SECRET = "s3cr3t-value"
KILLED = """
import json, sys, time
from pathlib import Path
from autostage.api.documents.assignment import Assignment
from autostage.runtime.trackers.session import Trackers

trackers = Trackers(Assignment.from_json(sys.argv[1]), Path(sys.argv[2]), lambda say: print(say, flush=True))
trackers.start([])
for line in sys.stdin:
    record = json.loads(line)
    trackers.log(record.pop("step"), record)
"""


def job(names, lr=0.5, steps=12):
    spec = JobSpec(
        entrypoint="train:job",
        params={"lr": lr, "hub_token": SECRET, "lora": {"r": 8}},
        training={"steps": steps, "globalBatchSize": 8, "logTo": names},
        template={"spec": {"containers": [{"name": "trainer", "env": [{"name": "A", "value": SECRET}]}]}},
    )
    return Assignment(name="tuned", spec=spec)


def record(step, scale=1):
    evaluation = {"eval_loss": scale * step / 2} if step % 4 == 0 else {}
    return {"step": step, "loss": scale * step / 8, **evaluation}


def by_name(records):
    names = {name for one in records for name in one} - {"step"}
    return {name: [(one["step"], one[name]) for one in records if name in one] for name in names}


def attempt(assignment, root, history, records, finished=True):
    said = []
    trackers = Trackers(assignment, root, said.append)
    trackers.start(iter(history))
    for one in records:
        trackers.log(one["step"], {name: value for name, value in one.items() if name != "step"})
    trackers.close(finished)
    return "\n".join(said)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(session, "FINISH_SECONDS", 240)
    monkeypatch.setattr(session, "STOP_SECONDS", 240)


@pytest.fixture
def runs_of(monkeypatch):
    def read(root):
        with monkeypatch.context() as reading:
            reading.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
            return mlflow_runs(root / "mlflow" / "mlruns")

    return read


@pytest.mark.parametrize("checkpoint", [4, 8], ids=["trackers ahead", "trackers behind"])
@pytest.mark.quick_cases(1)
def test_each_step_is_there_once_after_a_kill_and_a_resume(checkpoint, tmp_path, runs_of):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    assignment, records = job(ALL), [record(step) for step in range(1, 13)]
    command = [sys.executable, "-c", KILLED, assignment.model_dump_json(), tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as rank:
        print(*map(json.dumps, records[:6]), sep="\n", file=rank.stdin, flush=True)
        said = [rank.stdout.readline() for _ in ALL]
        assert not any("failed" in line for line in said), "".join(said)
        until(lambda: len(tensorboard_values(tmp_path / "tensorboard").get("loss", ())) == 6)
        until(lambda: runs_of(tmp_path)[0][1].get("loss", [])[5:])
        helpers = psutil.Process(rank.pid).children(recursive=True)
        os.kill(rank.pid, signal.SIGKILL)
    for helper in helpers:
        until(lambda helper=helper: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)
    server = EventAccumulator(str(tmp_path / "tensorboard"))
    assert served_values(server) == by_name(records[:6])
    (events,), (offline,) = (
        (tmp_path / "tensorboard").glob("events.*"),
        (tmp_path / "wandb").glob("offline-*"),
    )
    with events.open("ab") as torn:
        torn.write(events.read_bytes()[:17])
    notes = [folder / "notes.txt" for folder in (events.parent, offline / "files", tmp_path / "mlflow")]
    for path in notes:
        path.write_text("mine")

    said = attempt(assignment, tmp_path, records[:checkpoint], records[checkpoint:])

    assert "failed" not in said and "may not" not in said
    expected = by_name(records)
    assert tensorboard_values(tmp_path / "tensorboard") == served_values(server) == expected
    assert served_values(EventAccumulator(str(tmp_path / "tensorboard"))) == expected
    ((run, values),) = runs_of(tmp_path)
    assert (run.info.run_name, run.info.status, values) == ("tuned", "FINISHED", expected)
    wanted = {"params.lora.r": "8", "params.hub_token": HIDDEN, "training.globalBatchSize": "8"}
    assert wanted.items() <= run.data.params.items()
    ((run, values, exit_codes),) = wandb_runs(tmp_path / "wandb")
    assert (run.display_name, values, exit_codes) == ("tuned", expected, [0])
    assert offline.name.endswith(run.run_id)
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert config["params"]["lr"] == 0.5 and config["training"]["steps"] == 12
    assert [path.read_text() for path in notes] == ["mine"] * 3
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert tracker_folders(tmp_path) == [tmp_path / name for name in ALL]


@pytest.mark.slow
def test_steps_that_a_changed_job_computes_otherwise_are_not_kept(tmp_path, runs_of):
    old = [record(step) for step in range(1, 10)]
    new = [*old[:4], *(record(step, scale=2) for step in range(5, 13))]
    attempt(job(ALL), tmp_path, [], old, finished=False)
    with data_server(tmp_path / "tensorboard", tmp_path / "port") as served:
        until(lambda: served() == by_name(old))
        attempt(job(ALL, lr=0.25), tmp_path, new[:4], new[4:])
        until(lambda: served() == by_name(new))
    assert tensorboard_values(tmp_path / "tensorboard") == by_name(new)
    assert [values for _, values, _ in wandb_runs(tmp_path / "wandb")] == [by_name(new)]
    runs = [(run.data.params["params.lr"], run.info.status, values) for run, values in runs_of(tmp_path)]
    assert runs == [("0.5", "KILLED", by_name(old)), ("0.25", "FINISHED", by_name(new))]


@pytest.mark.slow
def test_training_longer_goes_on_with_the_run_and_any_name_arrives(tmp_path, runs_of):
    names = ["pass@1", "pass#1", "a", "a/b", "../up", "é" * 300]
    records = [{"step": step, "loss": 1.0, **dict.fromkeys(names, float(step))} for step in (1, 2, 3)]
    attempt(job(["mlflow", "tensorboard"], steps=2), tmp_path, [], records[:2])
    records[1] |= {"eval_loss": 0.5}
    theirs = {"note": "text", "nan": float("nan")}
    attempt(job(["mlflow", "tensorboard"], steps=3), tmp_path, [records[0] | theirs, records[1]], records[2:])
    assert tensorboard_values(tmp_path / "tensorboard") == by_name(records)
    ((run, values),) = runs_of(tmp_path)
    assert sorted(values.values()) == sorted(by_name(records).values())
    assert (run.data.params["training.steps"], run.data.params["training.steps.from_step_3"]) == ("2", "3")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_server_that_never_answers_holds_up_neither_training_nor_other_trackers(
    name, tmp_path, monkeypatch
):
    records = [record(step) for step in range(1, 3001)]  # more than a pipe would hold
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for variable in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(session, "FINISH_SECONDS", 0.5)
        trackers = Trackers(job([name, "tensorboard"]), tmp_path, (said := []).append)
        trackers.start([])
        silent.settimeout(120)
        with silent.accept()[0]:
            for one in records:
                trackers.log(one["step"], one)
            until(lambda: list(tmp_path.glob("tensorboard/events*")))
            until(lambda: tensorboard_values(tmp_path / "tensorboard") == by_name(records))
            trackers.close(finished=True)
    assert any(f"may not have reached {name}" in line for line in said)


@pytest.mark.slow
def test_a_tracker_that_fails_gets_every_step_once_it_works(tmp_path, runs_of):
    records = [record(step) for step in range(1, 6)]
    (tmp_path / "mlflow").write_text("in the way")
    trackers = Trackers(job(["mlflow"]), tmp_path, (said := []).append)
    trackers.start(records)
    until(lambda: said)
    assert "Logging to mlflow failed" in said[0] and (tmp_path / "mlflow").read_text() == "in the way"
    (tmp_path / "mlflow").unlink()
    trackers.close(finished=True)
    assert [values for _, values in runs_of(tmp_path)] == [by_name(records)]


def test_a_job_without_output_logs_only_where_a_variable_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "shared"))
    said = attempt(job(["tensorboard", "wandb"]), None, [], [record(1)])
    assert "Nothing is logged to wandb" in said
    (folder,) = tmp_path.glob("*/*")
    assert folder.name.startswith("tuned-") and tensorboard_values(folder) == by_name([record(1)])


def test_a_missing_library_is_named_even_beside_a_folder_of_its_name(tmp_path, monkeypatch):
    assert set(table.TRACKERS) == set(TrackerName.__args__)
    require_installed(ALL)
    (tmp_path / "only_logs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(table.TRACKERS, "wandb", table.TRACKERS["wandb"]._replace(package="only_logs"))
    with pytest.raises(UserError, match=r"autostage\[wandb\]"):
        require_installed(["wandb"])


def test_credentials_are_hidden_and_settings_that_resemble_them_are_not():
    shown = {"max_tokens": 5, "tokenizer": "a/b", "pad_token_id": 0, "num_key_value_heads": 2, "token": True}
    hidden = dict.fromkeys(["token", "HF_TOKEN", "apiKey", "aws_secret_access_key", "db_password_2"], SECRET)
    urls = [f"https://ada:{SECRET}@example.com/a", f"https://example.com/a?sig={SECRET}", "hf_" + "a" * 34]
    assert redacted({"shown": shown, "nested": [hidden], "urls": urls}) == {
        "shown": shown,
        "nested": [dict.fromkeys(hidden, HIDDEN)],
        "urls": [f"https://{HIDDEN}@example.com/a", f"https://example.com/a?{HIDDEN}", HIDDEN],
    }
