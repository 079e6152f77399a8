"""`kubectl apply` trains a split model on real stage pods, to plain PyTorch's weights."""

import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from autostage.api.documents.assignment import METRICS_PORT, Assignment
from autostage.api.documents.plan import Plan
from autostage.api.manifests.reading import parse_job
from autostage.runtime import Training
from tests.e2e import monitored
from tests.operator.driving import await_phase, condition, holding, stage_pods
from tests.operator.fixtures import template
from tests.runtime import harness
from tests.runtime.jobs import zoo

EXAMPLES = harness.ROOT / "manifests" / "examples"


def finished(cluster, name):
    job = await_phase(cluster, name, "Succeeded", "Failed", timeout=420)
    assert condition(job, "Complete").get("status") == "True", cluster.diagnostics()
    assert not holding(cluster, name)
    return job


def cpus_of_a_node(cluster):
    return int(cluster.get("node", "sandbox-1")["status"]["allocatable"]["cpu"])


def as_assignment(manifest):
    return Assignment(name="plain", spec=parse_job(manifest).spec)


@pytest.mark.slow
def test_distilgpt2_is_fine_tuned_on_two_stage_pods(namespace):
    name, text = "distilbert/distilgpt2", topics["assignment"]
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    manifest = yaml.safe_load((EXAMPLES / "distilgpt2.yaml").read_text())
    manifest["spec"]["params"] |= {
        "sequence_length": 32,
        "optimizer": "sgd",
        "lr": 0.01,
        "config": no_dropout,
    }
    manifest["spec"]["training"] |= {"steps": 3, "globalBatchSize": 4, "shuffle": False}
    output = namespace.claim("runs") / "distilgpt2"
    namespace.config_map("corpus", {"corpus.txt": text})
    namespace.apply(manifest)

    windows = torch.tensor(AutoTokenizer.from_pretrained(name)(text)["input_ids"]).unfold(0, 32, 32)
    plain = Training(
        lambda: AutoModelForCausalLM.from_pretrained(name, **no_dropout),
        [{"input_ids": ids, "labels": ids} for ids in windows],
        lambda named: torch.optim.SGD(named, lr=0.01, momentum=0.9),
    )
    expected = harness.plain(as_assignment(manifest), training=plain)

    job = finished(namespace, "distilgpt2")
    assert sorted(
        pod["metadata"]["labels"]["autostage.dev/stage"] for pod in stage_pods(namespace, "distilgpt2")
    ) == ["0", "1"]
    assert job["status"]["progress"]["step"] == 3
    assert float(job["status"]["progress"]["loss"]) == pytest.approx(expected.losses[-1], rel=1e-3)
    loaded, report = AutoModelForCausalLM.from_pretrained(output / "model", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert AutoTokenizer.from_pretrained(output / "model")("a b")["input_ids"] == [64, 275]
    harness.assert_matches(harness.Result(harness.read_result(output).losses, loaded.state_dict()), expected)


@pytest.mark.slow
def test_a_job_survives_a_deleted_pod_and_serves_metrics(namespace):
    manifest = {
        "apiVersion": "autostage.dev/v1alpha1",
        "kind": "AutoParallelJob",
        "metadata": {"name": "slow"},
        "spec": {
            "entrypoint": "monitored:job",
            "code": {"configMap": "code"},
            "training": {"steps": 80, "globalBatchSize": 4, "shuffle": False},
            "devices": {"type": "cpu", "min": 2},
            "parallelism": {"stages": 2},
            "output": {"claimName": "runs", "path": "nested/slow"},
        },
    }
    if namespace.sandbox:  # Its nodes hold two of these devices each, so one pod has two stages.
        manifest["spec"] |= {
            "devices": {"type": "cpu", "min": 3},
            "parallelism": {"stages": 3, "podLayout": "PerNode"},
            "template": template({"resources": {"requests": {"cpu": cpus_of_a_node(namespace) * 3 // 8}}}),
        }
    output = namespace.claim("runs") / "nested" / "slow"
    namespace.config_map("code", {"monitored.py": Path(monitored.__file__).read_text()})
    namespace.apply(manifest)
    namespace.wait(
        lambda: namespace.get("apj", "slow").get("status", {}).get("progress"), "live progress", 240
    )
    first, last = sorted(stage_pods(namespace, "slow"), key=lambda pod: pod["metadata"]["name"])
    if namespace.sandbox:  # On kind, pod addresses cannot be reached from outside.
        pods = namespace.get("apj", "slow")["status"]["plan"]["pods"]
        (shared,) = (pod for pod in pods if "stages" in pod)
        assert (len(shared["stages"]), shared["devices"], shared["stage"]) == (2, 2, min(shared["stages"]))
        labels = [int(pod["metadata"]["labels"]["autostage.dev/stage"]) for pod in (first, last)]
        assert labels == [pod["stage"] for pod in pods]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(f"http://{last['status']['podIP']}:{METRICS_PORT}/metrics").read().decode()
        assert float(metrics.split("\nautostage_training_step ")[1].split()[0]) >= 1
    namespace.kubectl("delete", "pod", last["metadata"]["name"], "--wait=false")

    job = finished(namespace, "slow")
    assert (job["status"]["restarts"], job["status"].get("failures", 0)) == (1, 0)
    resumed = [
        p["metadata"]["name"]
        for p in stage_pods(namespace, "slow")
        if p["metadata"]["name"] != first["metadata"]["name"]
    ]
    assert "Resuming after step" in namespace.logs(min(resumed))
    torch.manual_seed(0)
    harness.assert_matches(
        harness.read_result(output), harness.plain(as_assignment(manifest), training=monitored.job())
    )


@pytest.mark.slow
def test_a_branched_model_trains_under_the_learned_placer(namespace):
    """tests/runtime/parallel/test_branched_plans.py has the other branched models, under the same pins."""
    manifest = {
        "apiVersion": "autostage.dev/v1alpha1",
        "kind": "AutoParallelJob",
        "metadata": {"name": "unet"},
        "spec": {
            "entrypoint": "zoo:job",
            "params": {"family": "unet"},
            "code": {"configMap": "code"},
            "training": {"steps": 3, "globalBatchSize": 128, "microBatchSize": 64, "shuffle": False},
            "devices": {"type": "cpu", "min": 2},
            "parallelism": {"stages": 2, "replicas": 1, "microbatches": 2, "placer": "learned"},
            "output": {"claimName": "runs"},
        },
    }
    output = namespace.claim("runs") / "unet"
    namespace.config_map("code", {"zoo.py": Path(zoo.__file__).read_text()})
    namespace.apply(manifest)

    finished(namespace, "unet")
    plan = Plan.from_json((output / "plan.json").read_text())
    assert plan.placer == "learned" and plan.branched
    expected = harness.plain(as_assignment(manifest), 64, training=zoo.unet())
    harness.assert_matches(harness.read_result(output), expected)
