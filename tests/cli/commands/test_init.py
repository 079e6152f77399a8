"""`autostage init`: its manifests, read as the cluster reads them, and run as they are written."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import Gpu
from autostage.api.manifests.reading import read_manifest
from autostage.cli.commands import init as command
from autostage.cli.main import app
from autostage.operator.core.template import check_template
from tests.operator.driving import await_phase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hé"}]})
PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}
TRAIN = """
import torch
from autostage.runtime import Training as Job
from net import build

def _parts(lr):
    return Job(build, list(torch.randn(16, 4)), lambda named: torch.optim.SGD(named, lr), loss=loss)

def loss(model, batch):
    return model(batch).square().mean()

def tiny(lr, note="a: b # c", width=4):
    return _parts(lr)
"""
NET = "import torch\n\ndef build():\n    return torch.nn.Linear(4, 2)\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def init(*arguments, manifest="job.yaml"):
    result = CliRunner().invoke(app, ["init", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    spec = read_manifest(manifest).job.spec
    check_template(spec)
    return spec


@pytest.mark.parametrize(
    ("name", "content", "recipe"),
    [
        ("chat.jsonl", f"\ufeff\r\n{CHAT}\r\n", "sft"),
        ("chat.JSONL.gz", gzip.compress(CHAT.encode()), "sft"),
        ("pairs.json", json.dumps([PAIR], indent=2), "dpo"),
        ("sheet.csv", '\ufeffsep=;\r\n"Prompt";"Completion"\r\na;b\r\n', "sft"),
        ("pairs.tsv", "prompt\tchosen\trejected\na\tb\tc\n", "dpo"),
        ("book.txt", "[1] Once upon a time", "causal_lm"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_the_first_row_decides_the_entrypoint(name, content, recipe):
    write(name, content)
    spec = init(MODEL, name)
    assert spec.entrypoint == f"autostage.runtime.huggingface:{recipe}"
    assert (spec.params["model"], spec.params["text" if recipe == "causal_lm" else "data"]) == (MODEL, name)
    assert (spec.devices.type, spec.training.precision, spec.training.epochs) == ("cpu", "fp32", 1)
    assert (
        f"kubectl create configmap {spec.code.config_map} --from-file={name}\n"
        in Path("job.yaml").read_text()
    )


@pytest.mark.parametrize("name", ['a: "b" #c\nkind: $(x)\u2028é😀.jsonl', "sets/[1].jsonl", "../3e-4.jsonl"])
@pytest.mark.parametrize("rows", [1, 20_000], ids=["small", "large"])
def test_any_path_stays_text_and_leads_to_the_file_in_a_pod_too(name, rows, monkeypatch):
    Path("work").mkdir()
    monkeypatch.chdir("work")
    write(name, f"{CHAT}\n" * rows)
    spec = init("no", name)
    assert spec.params["model"] == "no" and Path(spec.params["data"]).samefile(name)
    (mount,), (volume,) = spec.trainer["volumeMounts"], spec.template["spec"]["volumes"]
    assert Path(spec.trainer["workingDir"], spec.params["data"]) == Path(mount["mountPath"])
    assert mount["subPath"].endswith(".jsonl")
    assert ("configMap" in volume, "persistentVolumeClaim" in volume) == (rows == 1, rows > 1)


def test_gpus_are_used_and_every_suggestion_is_valid(monkeypatch):
    monkeypatch.setattr(command, "_usable_gpus", lambda: [Gpu(compute_capability="9.0")] * 4)
    write("rows/train.jsonl", CHAT)
    write("model/config.json", "{}")
    spec = init("./model", "rows", "--param", "lr=1e-3", "--param=lora={r: 4}")
    assert (spec.devices.type, spec.max_devices, spec.training.precision) == ("gpu", 4, "bf16")
    assert {"model": "model", "data": "rows", "lr": 0.001, "lora": {"r": 4}}.items() <= spec.params.items()
    write("all.yaml", re.sub(r"(?m)^( +)# ", r"\1", Path("job.yaml").read_text()))
    assert read_manifest("all.yaml").job.spec.training.log_to == ["tensorboard"]


def test_other_parameters_bring_their_files_and_lose_the_adapters_rate():
    write("jobs/a.jsonl", CHAT)
    write("jobs/b.jsonl", CHAT)
    given = "--param=eval_data=jobs/b.jsonl", "--param=lora=null", "--output=jobs/job.yaml"
    spec = init(MODEL, "jobs/a.jsonl", *given, manifest="jobs/job.yaml")
    assert spec.params["eval_data"] == "b.jsonl" and not spec.params.get("lora") and "lr" not in spec.params
    assert "--from-file=a.jsonl --from-file=b.jsonl\n" in Path("jobs/job.yaml").read_text()


def test_a_python_file_is_read_and_not_run_and_torch_is_not_imported():
    write("src/train.py", f"raise SystemExit('ran')\n{TRAIN}")
    write("src/net.py", NET)
    write("src/unused.py", "")
    words = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "autostage.cli",
        "init",
        "src/train.py",
        "--param=lr=0.1",
    ]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0 and not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    spec = read_manifest("src/job.yaml").job.spec
    assert (spec.entrypoint, spec.params) == ("train:tiny", {"lr": 0.1})
    assert " --from-file=train.py --from-file=net.py\n" in Path("src/job.yaml").read_text()


def test_the_manifest_agrees_with_a_trainer_script_in_a_package():
    write("lab/__init__.py", "")
    write(
        "lab/tune.py",
        "import autostage.runtime as rt\nEPOCHS = 2\ndef job(size=4):\n"
        "    args = Arguments(per_device_train_batch_size=size, gradient_accumulation_steps=3,\n"
        "                     num_train_epochs=EPOCHS, bf16=True)\n"
        "    return rt.Training.from_trainer(Trainer(args=args))\n",
    )
    spec = init("lab/tune.py")
    found = spec.training
    assert (spec.entrypoint, spec.trainer["volumeMounts"][0]["mountPath"]) == ("lab.tune:job", "/data/lab")
    assert (found.global_batch_size, found.micro_batch_size, found.epochs, found.precision) == (
        12,
        4,
        2,
        "bf16",
    )


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([MODEL], "", "give a model and its data"),
        ([MODEL, "sets/missing.jsonl"], None, "there is no file sets/missing.jsonl"),
        ([MODEL, "a.jsonl"], '{"instruction": "a", "output": "b"}', "has instruction, output; a row needs"),
        ([MODEL, "a.jsonl"], CHAT.encode("utf-16"), "not UTF-8"),
        ([MODEL, "a.jsonl"], CHAT[:-5], "first row cannot be read"),
        ([MODEL, "a.parquet"], "PAR1", "first row cannot be read"),
        ([MODEL, "a.txt"], CHAT, "suffix .jsonl"),
        ([MODEL, "a.txt.gz"], gzip.compress(b"text"), "not UTF-8"),
        (["train.py"], TRAIN, "--param lr=VALUE"),
        (["train.py"], f"{TRAIN}\ndef other():\n    return _parts(1)", "several jobs"),
        (["train.py"], "def main():\n    return 1", "no function that returns"),
        (["train.py"], "def (", "not valid Python.*line 1"),
        (["my-train.py"], TRAIN, "cannot be imported"),
        (["random.py"], TRAIN, "cannot be imported"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_mistake_is_named_and_nothing_is_written(arguments, content, message):
    if content:
        write(arguments[-1], content)
    with pytest.raises(UserError, match=message):
        init(*arguments)
    assert not Path("job.yaml").exists()


def test_no_file_is_overwritten():
    write("chat.jsonl", CHAT)
    for name in ("job.yaml", "chat.jsonl"):
        write(name, CHAT)
        with pytest.raises(UserError, match="exists"):
            init(MODEL, "chat.jsonl", "-o", name)
        assert Path(name).read_text() == CHAT


def follow_comments(start, env=None):
    """Runs the header's commands that start with those words, as a user would paste them."""
    commands = re.findall(rf"(?m)^#   ({start}.*)", Path("job.yaml").read_text())
    assert commands
    for line in commands:
        subprocess.run(line, shell=True, check=True, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("in_package", [False, True], ids=["ConfigMap", "claim"])
def test_the_commands_in_the_comments_train_here_and_on_a_cluster(in_package, namespace, tmp_path_factory):
    from tests.runtime.harness import read_metrics

    namespace.need_sandbox()
    write("train.py", TRAIN)
    write("net/__init__.py" if in_package else "net.py", NET)
    init("train.py", "--param", "lr=0.01")
    if in_package:
        claim = namespace.claim("data")
        for local, there in re.findall(r"(?m)^#     (\S+) as (\S+)$", Path("job.yaml").read_text()):
            subprocess.run(["cp", "-r", local, claim / there], check=True)
    config = json.loads(namespace.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["contexts"][0]["context"]["namespace"] = namespace.namespace
    (kubeconfig := tmp_path_factory.mktemp("cluster") / "config").write_text(json.dumps(config))
    env = {**namespace.env, "KUBECONFIG": str(kubeconfig)}
    kubectl = shutil.which("kubectl", path=env["PATH"])
    write("commands/kubectl", f'#!/bin/sh\nexec {kubectl} -n {namespace.namespace} "$@"\n')
    write("commands/autostage", f'#!/bin/sh\nexec {sys.executable} -m autostage.cli "$@"\n')
    for script in Path("commands").iterdir():
        script.chmod(0o755)
    env["PATH"] = f"{Path('commands').resolve()}:{env['PATH']}"
    follow_comments("kubectl", env)
    follow_comments("autostage run", env)
    assert (
        await_phase(namespace, "train-tiny", "Succeeded", "Failed", timeout=420)["status"]["phase"]
        == "Succeeded"
    )
    follow_comments("autostage fetch", env)
    here, there = ([line["loss"] for line in read_metrics(out)] for out in ("runs/train-tiny", "train-tiny"))
    assert len(here) == 100 and there == pytest.approx(here, rel=1e-4)
    assert list(Path("train-tiny/model").glob("*.safetensors"))
