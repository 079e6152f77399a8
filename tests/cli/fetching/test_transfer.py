"""A fetch against the pod's own script, run here, over a connection that the tests break."""

import os
import random
import subprocess
import sys
from contextlib import closing

import pytest

from autostage.api.errors import UserError
from autostage.cli.cluster.connection import UNREACHABLE
from autostage.cli.fetching import in_pod, remote, transfer
from autostage.cli.fetching.destination import STATE_FOLDER, open_destination
from autostage.cli.fetching.pod import OutputSource, fetch_pod
from autostage.cli.fetching.remote import RemoteFile, RemoteFolder
from autostage.cli.fetching.transfer import CHECKPOINTS, RESULTS, OutputTransfer

BLOCK = 1000
WEIGHTS = "model/model.safetensors"


class Pipe:
    """`meddle` gets each block that arrives, and returns what is passed on."""

    def __init__(self, folder, meddle):
        command = [sys.executable, "-I", "-S", in_pod.__file__, "serve", folder.with_name("used"), folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.meddle = meddle

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def read(self, size):
        data = self.process.stdout.read(size)
        return self.meddle(data) if size == BLOCK else data

    def close(self):
        self.process.kill()
        self.process.communicate()


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and STATE_FOLDER not in path.parts)
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


@pytest.fixture
def source(tmp_path, monkeypatch):
    for module in (remote, transfer):
        monkeypatch.setattr(module, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(remote, "_PAUSES_SECONDS", (0, 0))
    files = {WEIGHTS: random.randbytes(10 * BLOCK + 7), "model/config.json": b"{}", "metrics.jsonl": b"1\n"}
    put(tmp_path / "claim", files)
    return tmp_path / "claim"


@pytest.fixture
def fetch(source, tmp_path):
    def run(names=RESULTS, meddle=lambda data: data, job="uid"):
        folder = RemoteFolder(lambda: Pipe(source, meddle), print)
        with open_destination(tmp_path / "here", job) as local, closing(folder):
            (done := OutputTransfer(folder, local, print)).run(names)
        return done.copied_bytes

    return run


def at_block(number, action):
    seen = []

    def meddle(data):
        seen.append(data)
        return action(data) if len(seen) == number else data

    return meddle


def raising(error):
    def action(_):
        raise error

    return action


def test_what_is_asked_for_arrives_and_nothing_else(source, fetch, tmp_path):
    results = contents(source) | {"model-best/a b\n$(c)/é": b"", "plan.json": b"plan"}
    saved = {"checkpoints/step-00000002/rank-0.tensors": b"x" * BLOCK, "run.json": b"run"}
    put(source, results | saved | {"mine.txt": b"mine", "checkpoints/.step-00000003.a-1.partial/x": b""})
    put(tmp_path, {"private": b"private"})
    (source / "model/link").symlink_to(tmp_path / "private")
    os.mkfifo(source / "model/pipe")
    for names, expected in (RESULTS, results), (CHECKPOINTS, results | saved):
        fetch(names)
        assert contents(tmp_path / "here") == expected
    assert fetch(["."]) == len(b"mine")
    assert contents(tmp_path / "here") == results | saved | {"mine.txt": b"mine"}


@pytest.mark.parametrize("fault", [raising(UserError("cut", UNREACHABLE)), lambda data: data[::-1]])
def test_a_broken_connection_or_a_damaged_block_is_tried_again(fault, source, fetch, tmp_path):
    assert fetch(meddle=at_block(4, fault)) == sum(map(len, contents(source).values()))
    assert contents(tmp_path / "here") == contents(source)


def test_blocks_that_never_arrive_whole_leave_no_file(fetch, tmp_path):
    with pytest.raises(UserError, match="damaged; run the command again"):
        fetch(meddle=lambda data: data[::-1])
    assert set(contents(tmp_path / "here")) == {"metrics.jsonl"}


def test_an_interrupted_fetch_leaves_no_half_model_and_resumes_after_its_good_blocks(source, fetch, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fetch(meddle=at_block(8, raising(KeyboardInterrupt())))
    assert set(contents(tmp_path / "here")) == {"metrics.jsonl"}
    partial = max((tmp_path / "here" / STATE_FOLDER).glob("*.partial"), key=lambda path: path.stat().st_size)
    partial.write_bytes(partial.read_bytes()[: 6 * BLOCK] + bytes(BLOCK + 5))
    assert fetch() == 4 * BLOCK + 7
    assert contents(tmp_path / "here") == contents(source)
    assert not list((tmp_path / "here").rglob("*.partial"))


def test_a_model_that_is_replaced_meanwhile_is_not_mixed_with_the_next(source, fetch, tmp_path):
    def replace(data):
        (source / "model").rename(source / ".model.replaced")
        put(source, {WEIGHTS: random.randbytes(10 * BLOCK + 7), "model/config.json": b"[]"})
        return data

    fetch(meddle=at_block(2, replace))
    assert contents(tmp_path / "here") == {k: v for k, v in contents(source).items() if k[0] != "."}


def test_metrics_that_grow_meanwhile_end_with_a_whole_line(source, fetch, tmp_path):
    lines = b"123456\n" * 1000
    put(source, {"metrics.jsonl": lines + b"12"})

    def append(data):
        with (source / "metrics.jsonl").open("ab") as file:
            file.write(b"3456\n")
        return data

    fetch(["metrics.jsonl"], at_block(1, append))
    # A write changes the file's time before its size. A read between the two lists the folder again.
    assert contents(tmp_path / "here") in ({"metrics.jsonl": lines}, {"metrics.jsonl": lines + b"123456\n"})
    fetch()
    assert contents(tmp_path / "here") == contents(source)


@pytest.mark.parametrize("case", ["edited metrics", "another job", "a new model", "other weights", "a link"])
def test_local_files_that_differ_are_never_replaced(case, source, fetch, tmp_path):
    here, job = tmp_path / "here", "other" if case == "another job" else "uid"
    fetch()
    put(source, {"metrics.jsonl": b"1\n2\n"})
    if case == "edited metrics":
        put(here, {"metrics.jsonl": b"mine"})
    elif case == "a new model":
        put(source, {WEIGHTS: random.randbytes(10 * BLOCK + 7)})
    elif case == "other weights":
        (source / WEIGHTS).rename(source / "model/model-00001-of-00001.safetensors")
    elif case == "a link":
        put(source, {"model-ema/x": b"x"})
        (here / "model-ema").symlink_to(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="move it away"):
        fetch(job=job)
    assert contents(tmp_path) == before


def test_files_that_are_there_already_are_verified_and_not_copied(source, fetch, tmp_path):
    put(tmp_path / "here", contents(source))
    assert fetch() == 0


@pytest.mark.parametrize("path", ["../x", "/x", "model/../../x", "", "a//b", f"{STATE_FOLDER}/fetched.json"])
def test_no_listed_path_leads_out_of_the_destination(path, tmp_path):
    with open_destination(tmp_path / "here", "uid") as local, pytest.raises(UserError, match="outside"):
        local.target(RemoteFile(path, 1, 1, 1))


def test_the_pod_reads_as_the_jobs_user_and_changes_no_owner():
    trainer = {
        "name": "trainer",
        "env": [{"name": "HF_TOKEN", "value": "x"}],
        "securityContext": {"runAsUser": 7},
    }
    given = {"containers": [trainer], "securityContext": {"fsGroup": 9}, "imagePullSecrets": [{"name": "a"}]}
    holder = {"spec": {"nodeName": "gpu-1", "tolerations": [{"key": "gpu", "operator": "Exists"}]}}
    spec = fetch_pod("f", OutputSource("runs", "job", "image", "uid", {"spec": given}), holder)["spec"]
    security = spec["securityContext"]
    assert (security["runAsUser"], security["supplementalGroups"], security.get("fsGroup")) == (7, [9], None)
    assert (spec["imagePullSecrets"], spec["tolerations"]) == ([{"name": "a"}], holder["spec"]["tolerations"])
    assert "gpu-1" in str(spec["affinity"]) and "HF_TOKEN" not in str(spec)
