"""Each image works with only its own role's libraries, and the wheel asks for those of every role."""

import importlib.metadata
import shlex
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from autostage.api.hardware.cluster_settings import SLOTS_LABEL
from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.api.probe import ProbeResult
from autostage.cli.main import app
from autostage.sandbox.addons.chart import ensure_operator
from autostage.sandbox.binaries import Binaries
from autostage.sandbox.layout import NODES, OPERATOR_NAMESPACE
from autostage.sandbox.lifecycle import running
from tests.cluster import Cluster
from tests.e2e.gating import GatedJob, cpu_pool
from tests.e2e.test_topology_agent import AGENT, MATRIX
from tests.operator.driving import operator_pod

IMPORT_ALL = """
import importlib, pkgutil, sys
for name in sys.argv[1:]:
    folders = getattr(importlib.import_module(name), "__path__", [])
    for found in pkgutil.walk_packages(folders if name.startswith("autostage") else [], name + "."):
        importlib.import_module(found.name)
"""
RUNS = {
    "operator": ["autostage.operator", "autostage.runtime.topology.agent", "numba"],
    "runtime": ["autostage.runtime", "transformers.modeling_utils"],
}
LACKS = {
    "operator": ["torch", "matplotlib", "torch_geometric", "scipy", "transformers", "typer", "kopf"],
    "runtime": ["kopf", "numba", "torch_geometric", "kubernetes", "matplotlib"],
}
ONLY_FOR_THE_COMMAND = ["celpy"]


def python(env: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([env / "bin/python", "-I", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("image", RUNS)
def test_an_image_imports_its_own_modules_and_lacks_the_others_libraries(
    images: dict[str, Path], image: str
) -> None:
    result = python(images[image], "-c", IMPORT_ALL, *RUNS[image])
    assert result.returncode == 0, result.stderr
    code = "import importlib.util, sys; print(list(filter(importlib.util.find_spec, sys.argv[1:])))"
    assert python(images[image], "-c", code, *LACKS[image], *ONLY_FOR_THE_COMMAND).stdout == "[]\n"


def test_the_command_says_what_an_image_lacks(images: dict[str, Path]) -> None:
    command = [images["runtime"] / "bin/autostage", "status", "job"]
    result = subprocess.run(command, env={}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install" in result.stderr and "Traceback" not in result.stderr


def test_the_wheel_requires_the_libraries_of_every_role(wheel: Path) -> None:
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    needed = {entry.name for entry in map(Requirement, distribution.requires or []) if not entry.marker}
    assert {"numpy", "kubernetes", "numba", "torch", "scipy", "typer", "matplotlib", "cel-python"} <= needed


def use_images(script: Path, images: dict[str, Path]) -> None:
    """Replaces the sandbox's one `python`, so that each pod gets the environment of its image."""
    operator, runtime = (shlex.quote(str(images[name] / "bin/python")) for name in ("operator", "runtime"))
    script.write_text(f"""#!/bin/sh
case "$2" in
    autostage.operator | *.topology.agent) echo "in the operator image"; exec {operator} "$@" ;;
    *) echo "in the runtime image"; exec {runtime} "$@" ;;
esac
""")


@pytest.mark.slow
def test_every_kind_of_pod_works_in_its_image(
    images: dict[str, Path], binaries: Binaries, tmp_path: Path
) -> None:
    with running(tmp_path, chart=False) as sandbox:
        use_images(sandbox.state / "image/python", images)
        ensure_operator(sandbox)
        cluster = Cluster.of(sandbox)
        system = cluster.within(OPERATOR_NAMESPACE)
        assert "in the operator image" in system.logs(operator_pod(cluster)["metadata"]["name"])

        agent = system.get("daemonset", AGENT)["spec"]["template"]["spec"]
        volume = {"name": "saved", "configMap": {"name": "saved"}}
        agent |= {"nodeName": NODES[0], "affinity": None, "volumes": [volume]}
        agent["containers"][0] |= {
            "args": ["--from-file", "/saved/topo.txt"],
            "volumeMounts": [{"name": "saved", "mountPath": "/saved"}],
        }
        system.config_map("saved", {"topo.txt": MATRIX})
        system.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}, "spec": agent})
        system.wait(
            lambda: system.get("node", NODES[0])["metadata"]["annotations"].get(GPUS_ANNOTATION), "the GPUs"
        )

        options = ["probe", "--cluster", "--devices=cpu", f"--node={NODES[1]}", "--seconds=0.05", "-ojson"]
        variables = {"KUBECONFIG": cluster.env["KUBECONFIG"]}
        printed = CliRunner().invoke(app, options, env=variables, catch_exceptions=False).stdout
        assert ProbeResult.from_json(printed).findings

        taint = {"key": SLOTS_LABEL, "effect": "NoSchedule"}
        pins = {"stages": 1, "replicas": 2, "gradientExchange": "aggregator"}
        with (
            cluster.fresh_namespace() as team,
            cpu_pool(team, nodes=2, devices=1) as (_, pod),
            cluster.node("aggregation-point", {SLOTS_LABEL: "1"}, {"cpu": "4"}, [taint]),
        ):
            job = GatedJob(team, "job", pod, 5, devices={"type": "cpu", "min": 2}, parallelism=pins)
            plan = job.finish_and_compare()["plan"]
            assert plan["exchange"] == "aggregator"
            assert "in the runtime image" in team.logs(plan["pods"][0]["name"])
