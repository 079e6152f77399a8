"""The installed command, away from the checkout.

A wheel and a git URL install the same files, so each long path runs on only one of them.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from autostage.sandbox.binaries import Binaries

STEPS = 12


def autostage(env: Path, folder: Path, *args: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [env / "bin/autostage", *args]
    result = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def shorten_demo(env: Path) -> None:
    """This saves a minute, and shows that it is the installed job that runs."""
    (path,) = env.glob("lib/*/site-packages/autostage/bundled/manifests/demo/job.yaml")
    job = yaml.safe_load(path.read_text())
    job["spec"]["training"]["steps"] = STEPS
    path.write_text(yaml.safe_dump(job))


def assert_trained(output: Path) -> None:
    losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == STEPS
    assert losses[-1] < 0.8 * losses[0]
    assert len(json.loads((output / "plan.json").read_text())["stages"]) == 2
    assert list((output / "model").glob("*.safetensors"))


def processes_under(folder: Path) -> list[psutil.Process]:
    return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]


@pytest.mark.slow
def test_the_demo_trains_on_two_pods_and_cleans_up(
    from_wheel: Path, binaries: Binaries, tmp_path: Path
) -> None:
    shorten_demo(from_wheel)
    (tmp_path / "scratch").mkdir()
    result = autostage(from_wheel, tmp_path, "demo", TMPDIR=str(tmp_path / "scratch"))
    assert "kubectl apply" in result.stderr
    assert len(re.findall(r"^\s*[01]\s+sandbox-\d", result.stdout, re.MULTILINE)) == 2, result.stdout
    assert re.search(r"^step +\d+ +loss \d", result.stdout, re.MULTILINE)
    assert result.stdout.endswith("The model is in runs/demo/model\n")
    assert_trained(tmp_path / "runs/demo")
    assert not list((tmp_path / "scratch").iterdir())
    assert not processes_under(tmp_path)


def test_without_cluster_binaries_the_demo_says_why_and_uses_run(from_git: Path, tmp_path: Path) -> None:
    shorten_demo(from_git)
    (tmp_path / "runs/demo").mkdir(parents=True)
    (tmp_path / "runs/demo/mine").touch()
    nowhere = str(tmp_path / "nowhere")
    result = autostage(from_git, tmp_path, "demo", PATH=nowhere, XDG_CACHE_HOME=nowhere)
    assert (
        "No cluster can run here: the sandbox needs" in result.stderr and "$ autostage run" in result.stderr
    )
    assert_trained(tmp_path / "runs/demo-2")
    assert [path.name for path in (tmp_path / "runs/demo").iterdir()] == ["mine"]


@pytest.mark.slow
def test_sandbox_up_returns_with_the_operator_ready(
    from_git: Path, binaries: Binaries, tmp_path: Path
) -> None:
    try:
        autostage(from_git, tmp_path, "sandbox", "up", "--dir", "my cluster")
        exports = autostage(from_git, tmp_path, "sandbox", "up", "--dir", "my cluster").stdout
        script = """
            helm list --all-namespaces --short
            kubectl get pods --namespace autostage-system --output 'jsonpath={..containerStatuses[*].ready}'
            kubectl get autoparalleljobs
        """
        assert subprocess.check_output(["sh", "-ec", exports + script], text=True) == "autostage\ntrue"
    finally:
        autostage(from_git, tmp_path, "sandbox", "down", "--dir", "my cluster")
    assert not list((tmp_path / "my cluster").iterdir())
    assert not processes_under(tmp_path)
