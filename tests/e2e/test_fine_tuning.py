"""The example of `sft` goes from `kubectl apply` to an adapter that PEFT loads on the user's machine."""

import json

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.test_fetch import fetch
from tests.e2e.test_training import EXAMPLES, finished
from tests.operator.driving import stage_pods

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def loss_on_answers(model, tokenizer, lines):
    total = count = 0
    for line in lines:
        chat = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        labels, answer_length = ids.clone(), ids.shape[1] - len(prompt)
        labels[:, : len(prompt)] = -100
        total += model(input_ids=ids, labels=labels).loss.item() * answer_length
        count += answer_length
    return total / count


@pytest.mark.slow
def test_smollm2_is_lora_tuned_on_two_stage_pods_and_survives_a_deleted_one(namespace, tmp_path, monkeypatch):
    data, manifest = yaml.safe_load_all((EXAMPLES / "sft.yaml").read_text())
    manifest["spec"]["training"] |= {"epochs": 5, "checkpointEverySteps": 1}
    output = namespace.claim("runs") / "pirate"
    namespace.apply(data, manifest)

    namespace.wait(lambda: any(output.glob("checkpoints/step-*[0-9]/checkpoint.json")), "a checkpoint", 420)
    pods = stage_pods(namespace, "pirate")
    namespace.kubectl("delete", "pod", pods[-1]["metadata"]["name"], "--wait=false")
    assert sorted(pod["metadata"]["labels"]["autostage.dev/stage"] for pod in pods) == ["0", "1"]

    status = finished(namespace, "pirate")["status"]
    assert status["steps"] == status["progress"]["step"] == 10  # Five times eight rows, in fours.
    # The new pods have read the base again, into a /tmp of their own.
    resumed = [pod["metadata"]["name"] for pod in stage_pods(namespace, "pirate")]
    assert any("Resuming after step" in namespace.logs(name) for name in resumed)
    assert sum(file.stat().st_size for file in output.rglob("*")) < 50e6

    monkeypatch.setenv("KUBECONFIG", namespace.env["KUBECONFIG"])
    fetch(namespace, "pirate", tmp_path)
    records = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records if "loss" in record] == list(range(1, 11))
    adapter, held_out = tmp_path / "model", data["data"]["eval.jsonl"].splitlines()
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == BASE
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    before = loss_on_answers(base, tokenizer, held_out)
    after = loss_on_answers(PeftModel.from_pretrained(base, adapter), tokenizer, held_out)
    assert [record["eval_loss"] for record in records if "eval_loss" in record][-1] == pytest.approx(
        after, rel=1e-4
    )
    assert after < 0.9 * before
