"""The README's quick start, run as it is written."""

import json
import os
import re
import shlex
import subprocess
import sysconfig

import pytest

from autostage.api.bundled import bundled

ROOT = bundled("README.md").parent
README = (ROOT / "README.md").read_text(encoding="utf-8")


def block_with(command):
    (block,) = (text for text in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) if command in text)
    return block


@pytest.fixture
def folder(tmp_path):
    """As a checkout is once the reader has saved the README's two files in it."""
    files = re.findall(r"```\w+\n# (\S+\.\w+)\n(.*?)```", README, re.DOTALL)
    assert [name for name, _ in files] == ["train.py", "job.yaml"]
    for name, text in files:
        (tmp_path / name).write_text(text, encoding="utf-8")
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    return tmp_path


def shell(script, folder, env):
    env = {**env, "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-exc", script], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_trained(output):
    losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 200 and sum(losses[-20:]) < sum(losses[:20]) / 2
    assert list((output / "model").glob("*.safetensors"))


def test_the_commands_for_this_machine(folder):
    printed = shell(block_with("autostage verify "), folder, os.environ)
    assert "Plan: 2 stages" in printed and "The split matches plain PyTorch" in printed
    assert_trained(folder / "runs/mine")
    assert "<svg" in (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_commands_for_fine_tuning(tmp_path):
    """The real model is trained, on a few rows."""
    from peft import PeftConfig

    turns = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A parrot."}]
    (tmp_path / "chat.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 24)
    install, _, script = block_with("autostage init ").partition("\n")
    assert install.startswith("pip install")
    shell(script, tmp_path, os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")})
    losses = [json.loads(line)["loss"] for line in (tmp_path / "runs/chat/metrics.jsonl").open()]
    assert losses[-1] < losses[0]
    assert PeftConfig.from_pretrained(tmp_path / "runs/chat/model").base_model_name_or_path in script


@pytest.mark.slow
def test_the_commands_for_a_cluster(cluster, folder):
    """`sandbox up` is given the shared sandbox, which it finds running, and `down` a folder without one."""
    sandbox, script = cluster.need_sandbox(), block_with("autostage sandbox up")
    for command, place in (("up", sandbox.root), ("down", folder)):
        script, count = re.subn(rf"(?<=sandbox {command} --dir )[^\s)]+", shlex.quote(str(place)), script)
        assert count == 1
    try:
        printed = shell(script, folder, cluster.env | {"KUBECONFIG": str(folder / "none")})
        assert_trained(folder / "mine")
    finally:
        cluster.kubectl(
            "delete", "apj/mine", "configmap/my-code", "pvc/runs", "--ignore-not-found", "--wait=false"
        )
    assert "default/mine: Succeeded" in printed and "step 200 of 200" in printed
    assert "<svg" in (folder / "job.html").read_text(encoding="utf-8")
    assert re.search(r"Bottleneck .* \(measured\)", printed)
    assert set(re.findall(r"^\[a1-(stage\d)\] step 200/200", printed, re.MULTILINE)) == {"stage0", "stage1"}
