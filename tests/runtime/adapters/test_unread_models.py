"""Models that a script loads or constructs have their usual values, and take no memory."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from autostage.runtime.adapters.hf import unread_models
from autostage.runtime.adapters.hf.model_copies import ModelCopies
from autostage.runtime.adapters.hf.unread_weights import unread
from autostage.runtime.model.deferred_init import build_deferred, build_materialized
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.safetensors_header import header_for
from autostage.runtime.weights.loading import WeightFiles
from autostage.runtime.weights.random_init import initialize_pieces
from tests.runtime import harness
from tests.runtime.adapters import in_process
from tests.runtime.jobs import trainer_scripts as scripts


def _swap(model):
    model.lm_head.weight, model.model.embed_tokens.weight = (
        model.model.embed_tokens.weight,
        model.lm_head.weight,
    )


CHANGES = {
    "nothing": lambda model: None,
    "cast": lambda model: model.half(),
    "small write": lambda model: model.model.norm.weight.data.mul_(2),
    "large write": lambda model: model.state_dict()["lm_head.weight"][3].zero_(),
    "read": lambda model: model.lm_head.weight.detach().numpy().sum(),
    "resize": lambda model: model.resize_token_embeddings(310, mean_resizing=False),
    "swap": _swap,
    "copy": lambda model: model.add_module("twin", copy.deepcopy(model.lm_head)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("origin", ["loaded", "constructed"])
def test_a_rank_gets_the_weights_of_the_plain_script(origin, change, folder, monkeypatch):
    def script():
        torch.manual_seed(3)
        if origin == "loaded":
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        else:
            model = LlamaForCausalLM(LlamaConfig(vocab_size=300, **scripts.SIZES))
        CHANGES[change](model)
        return model, torch.rand(1)

    monkeypatch.setattr(unread_models, "SMALLEST_UNDRAWN_BYTES", 0)
    expected, next_number = script()
    with unread_models.unread_models():
        model, number = script()
        copies = ModelCopies(model)
    assert number == next_number
    assert bool(unread(model.model.embed_tokens.weight)) == (change != "resize")
    assert bool(copies.folder) == (origin == "loaded" and change in ("nothing", "cast", "read"))
    pieces = [TensorPiece.whole(name, torch.zeros_like(p)) for name, p in expected.named_parameters()]
    if copies.folder:
        WeightFiles(copies.folder, build_materialized(copies, 0)).read_into(pieces)
    else:
        initialize_pieces(copies, 0, build_deferred(copies, 0), pieces, pieces)
    torch.testing.assert_close(
        {piece.key: piece.values for piece in pieces}, expected.state_dict(), rtol=0, atol=0
    )


def test_a_model_that_no_trainer_takes_is_an_ordinary_one(folder):
    with unread_models.unread_models():
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), AutoModelForCausalLM.from_pretrained(folder).state_dict())


_MEASURE = """
import re, sys
from autostage.api.documents.assignment import Assignment
from autostage.runtime.entrypoint import load_training
from autostage.runtime.model.deferred_init import build_deferred

for text in sys.argv[1:]:
    build_deferred(load_training(Assignment.from_json(text)).model, 0)
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's peak of memory")
def test_the_entrypoint_holds_no_large_weight(folder, tmp_path):
    """Its weights take 8.6 GB in fp32, and the file is a hole."""
    scripts.save_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 8, "head_dim": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        weights = LlamaForCausalLM(LlamaConfig.from_pretrained(tmp_path)).state_dict()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(header_for({name: (weight.shape, torch.bfloat16) for name, weight in weights.items()}))
        file.truncate(file.tell() + 2 * sum(weight.numel() for weight in weights.values()))
    cases = [("dpo_lora", folder), *((name, str(tmp_path)) for name in ("accumulating", "dpo", "dpo_lora"))]
    jobs = [in_process.job("trainer_scripts:job", {"script": name, "folder": path}) for name, path in cases]
    command = [sys.executable, "-c", _MEASURE, *(job.model_dump_json() for job in jobs)]
    lines = subprocess.run(command, cwd=harness.ROOT, check=True, capture_output=True, text=True).stdout
    first, *_, last = (int(line.split()[1]) for line in lines.splitlines() if line.startswith("peak"))
    print(
        f"Peak memory: {first / 1024:.0f} MiB with the small model, and {last / 1024:.0f} MiB with the large."
    )
    assert last - first < 200 * 1024
