"""`kubectl apply` fine-tunes a real model in bf16 on GPU nodes, whose pods have the stand-in."""

from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pydoc_data.topics import topics

import psutil
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from autostage.api.hardware.links import Links, links_annotation
from autostage.api.hardware.topology import Speed
from autostage.runtime import Training
from autostage.sandbox.node.gpus import GPU
from tests.e2e.test_training import EXAMPLES, as_assignment, finished
from tests.operator.driving import POOL_LABEL, stage_pods
from tests.operator.fixtures import template
from tests.runtime import harness
from tests.stand_in.events import LOG_VARIABLE, Events

MODEL, TEXT, LENGTH, STEPS = "distilbert/distilgpt2", topics["assignment"], 32, 6
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@pytest.fixture
def gpu_nodes(namespace, stand_in):
    """Two nodes of one GPU. Gives the template of a pod that goes there."""
    pool = {POOL_LABEL: "stand-in"}
    labels = pool | {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3", f"{GPU}.memory": "81559"}
    taint = {"key": POOL_LABEL, "effect": "NoSchedule"}
    # Over a usual network, the planner would rather leave one stage empty than share the tied embedding.
    fast = Speed(bytes_per_second=1e12, latency_seconds=1e-6)
    links = Links(device_type="gpu", measured_at=datetime.now(UTC), network=fast)
    with ExitStack() as stack:
        for name in ("stand-in-0", "stand-in-1"):
            stack.enter_context(namespace.node(name, labels, {GPU: "1"}, [taint], gpu_driver=stand_in.driver))
            namespace.kubectl(
                "annotate", "node", name, f"{links_annotation('gpu', False)}={links.model_dump_json()}"
            )
        yield {"nodeSelector": pool, "tolerations": [{"key": POOL_LABEL, "operator": "Exists"}]}


def kill(cluster, pod):
    """With no warning, as when its node runs out of memory."""
    supervisor = psutil.Process(int(cluster.need_sandbox().pid_file.read_text()))
    (victim,) = (
        child for child in supervisor.children() if pod["metadata"]["uid"] in " ".join(child.cmdline())
    )
    for process in victim.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def plain_fine_tuning():
    windows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"]).unfold(0, LENGTH, LENGTH)
    return Training(
        lambda: AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT),
        [{"input_ids": ids, "labels": ids} for ids in windows],
        lambda named: torch.optim.SGD(named, lr=0.01, momentum=0.9),
    )


def test_distilgpt2_is_fine_tuned_in_bf16_on_two_gpu_pods_and_survives_a_killed_one(namespace, gpu_nodes):
    runs = namespace.claim("runs")
    output, manifest = runs / "distilgpt2", yaml.safe_load((EXAMPLES / "distilgpt2.yaml").read_text())
    spec = manifest["spec"]
    spec["params"] |= {"sequence_length": LENGTH, "optimizer": "sgd", "lr": 0.01, "config": NO_DROPOUT}
    spec["training"] |= {"steps": STEPS, "globalBatchSize": 2, "shuffle": False}
    in_fp32_on_the_cpu = as_assignment(manifest)
    spec["training"] |= {"precision": "bf16", "checkpointEverySteps": 2}
    spec["devices"]["type"] = "gpu"
    spec["template"] = template(
        {"env": [{"name": LOG_VARIABLE, "value": "/output/distilgpt2/events"}]}, **gpu_nodes
    )
    namespace.config_map("corpus", {"corpus.txt": TEXT})
    namespace.apply(manifest)
    expected = harness.plain(in_fp32_on_the_cpu, training=plain_fine_tuning())

    namespace.wait(lambda: any(output.glob("checkpoints/step-*[0-9]/checkpoint.json")), "a checkpoint", 300)
    pods = stage_pods(namespace, "distilgpt2")
    assert [pod["spec"]["containers"][0]["resources"]["limits"][GPU] for pod in pods] == ["1", "1"]
    kill(namespace, pods[-1])

    assert finished(namespace, "distilgpt2")["status"]["restarts"] == 1
    resumed = [pod["metadata"]["name"] for pod in stage_pods(namespace, "distilgpt2")]
    assert any("Resuming after step" in namespace.logs(name) for name in resumed)
    sent = Events.parse((output / "events").read_text().splitlines()).sent_bytes()
    hidden_state_bytes = 2 * LENGTH * 768 * 2
    assert sum(size for (name, _), size in sent.items() if name == "send") >= STEPS * 2 * hidden_state_bytes
    loaded, report = AutoModelForCausalLM.from_pretrained(output / "model", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert AutoTokenizer.from_pretrained(output / "model")("a b")["input_ids"] == [64, 275]
    actual = harness.Result(harness.read_result(output).losses, loaded.state_dict())
    assert actual.losses == pytest.approx(expected.losses, rel=0.01)
    assert harness.update_error(actual, expected) < 0.05
