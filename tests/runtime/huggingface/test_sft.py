"""The parameters of `sft` and `dpo`, the models that they build, and what a run leaves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.entrypoint import call_entrypoint, call_for_trial
from autostage.runtime.huggingface import causal_lm, dpo, sft
from autostage.runtime.huggingface.isolation import require_isolation
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.settings import resolve_settings
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.weights import loading
from tests.runtime import harness
from tests.runtime.checkpoint.test_model_folders import assert_computes_as, train_and_write
from tests.runtime.huggingface import tiny


@pytest.fixture
def params(model, cache, tmp_path):
    return {"model": model, "data": tiny.write(tmp_path / "a.jsonl", tiny.rows("messages", 8))}


def configured(training, **settings):
    resolve_settings(training, TrainingSettings(**{"steps": 10, "globalBatchSize": 2} | settings))
    return training


def held_out_loss(network, tokenizer, path):
    """The mean loss of the last answers' tokens, one conversation at a time."""
    total = count = 0
    for line in Path(path).read_text().splitlines():
        messages = json.loads(line)["messages"]
        asked = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        logits = network(ids[None]).logits[0, asked - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[asked:], reduction="sum").item()
        count += len(logits)
    return total / count


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lora": {"alpha": 16}}, "no key 'alpha'; did you mean 'lora_alpha'"),
        ({"lora": {"r": 0}}, "lora.r is 0"),
        ({"lora": {"init_lora_weights": "pissa"}}, "lora.init_lora_weights is 'pissa'"),
        ({"lora": {"layer_replication": [[0, 1]]}}, "lora.layer_replication is not supported"),
        ({"lora": {"target_modules": ["q_proj", "v_porj"]}}, "no module 'v_porj'; did you mean 'v_proj'"),
        ({"lora": {"target_modules": ["nothing"]}}, "lora does not fit"),
        ({"lora": {"target_modules": "q_proj, v_proj"}}, "is the text 'q_proj, v_proj'.*give a list"),
        ({"lora": {"target_modules": "*_proj"}}, "no regular expression"),
        ({"lora": {"target_modules": ["all-linear"]}}, "write it alone"),
        ({"revision": 1234567}, "revision is 1234567.*put it in quotes"),
        ({"revision": "v1"}, "revision is for a model on the Hub"),
        ({"lora": {"revision": "v1"}}, "move it to spec.params.revision"),
        ({"lora": True}, "lora is True"),
        ({"lr": "fast"}, "lr is 'fast'"),
        ({"lr": -1}, "lr is -1"),
        ({"schedule": "cosin"}, "use one of constant"),
        ({"warmup_steps": 2.5}, "give whole steps"),
        ({"max_length": 10**6}, "max_length must be from 2 to 2048"),
        ({"chat_template": "chatml"}, "neither a Jinja template nor"),
        (
            {"chat_template": "{{ raise_exception('No system') }}"},
            "line 1: the chat template fails .*No system",
        ),
        ({"config": {"rms_norm_eps": "small"}}, "config.rms_norm_eps cannot be 'small'"),
    ],
)
def test_a_mistake_in_the_params_is_named(change, words, params):
    with pytest.raises(UserError, match=words):
        sft(**params | change).model()


def test_a_model_that_cannot_be_used_is_named(params, tmp_path):
    folder = shutil.copytree(params["model"], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match="chat_template is needed for messages"):
        sft(folder, params["data"])
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "fp8"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="is quantized"):
        sft(folder, params["data"])
    (folder / "config.json").rename(folder / "adapter_config.json")
    with pytest.raises(UserError, match="is an adapter; merge it"):
        sft(folder, params["data"])
    with pytest.raises(UserError, match="the reference model's biases"):
        dpo(**params, lora={"bias": "all"})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "is an adapter; merge it"),
        ({"config.json": '{"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}'}, "with its own code"),
        ({"tokenizer.json": "version https://git-lfs"}, "the tokenizer of .* cannot be loaded"),
        ({"model.safetensors": "version https://git-lfs"}, "cannot be read as safetensors"),
        (
            {"config.json": '{"model_type": "qwen2"}', "tokenizer.json": None, "tokenizer_config.json": None},
            "has no tokenizer",
        ),
    ],
)
def test_a_folder_that_would_give_another_model_or_none_is_refused(files, words, params, tmp_path):
    folder = shutil.copytree(params["model"], tmp_path / "model")
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(UserError, match=words):
        sft(folder, tiny.write(tmp_path / "b.jsonl", tiny.rows("text", 2)), lora={}).model()


PINNED = "1" * 40


@pytest.fixture
def hub(params, tmp_path, monkeypatch):
    """An offline cache of the Hub, in which `us/tiny` has the tag v1, and every file has changed since."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub/models--us--tiny/refs").mkdir(parents=True)
    for name, commit in {"v1": PINNED, "main": "2" * 40}.items():
        (refs / name).write_text(commit)
        latest = shutil.copytree(params["model"], refs.parent / "snapshots" / commit)
    config = AutoConfig.from_pretrained(latest, rms_norm_eps=0.5)
    AutoModelForCausalLM.from_config(config).save_pretrained(latest)
    (latest / "chat_template.jinja").write_text(tiny.template("qwen3"))
    return refs.parent / "snapshots" / PINNED


@pytest.mark.parametrize("recipe", [sft, dpo, causal_lm])
def test_a_revision_pins_the_weights_the_configuration_and_the_tokenizer(recipe, hub, tmp_path):
    (data := tmp_path / "text.txt").write_text(" ".join(tiny.WORDS * 20))
    if recipe is not causal_lm:
        data = tiny.write(tmp_path / "b.jsonl", tiny.rows("messages" if recipe is sft else "pairs", 2))
    training = recipe("us/tiny", data, revision="v1")
    network = training.model()
    training.on_save(tmp_path / "saved")
    assert training.weights == hub != recipe("us/tiny", data).weights
    assert (network.reference if recipe is dpo else network).config.rms_norm_eps == 1e-6
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == tiny.template("smollm2")
    with pytest.raises(UserError, match=r"revision 'v2' .*check the name and spec.params.revision"):
        recipe("us/tiny", data, revision="v2")


def test_an_adapter_loads_the_revision_that_it_was_trained_on(hub, params, tmp_path):
    from peft import AutoPeftModelForCausalLM, PeftConfig

    training = sft("us/tiny", params["data"], lora={}, revision="v1")
    network = tiny.load_weights(training.model(), training.weights)
    saved = PeftConfig.from_pretrained(folder := train_and_write(network, tmp_path / "out", training.weights))
    assert (saved.base_model_name_or_path, saved.revision) == ("us/tiny", PINNED)
    assert_computes_as(AutoPeftModelForCausalLM.from_pretrained(folder), network)


def test_a_token_that_the_model_lacks_is_named(params, tmp_path):
    folder, tokenizer = shutil.copytree(params["model"], tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    assert len(sft(folder, params["data"]).dataset) == 8
    with pytest.raises(UserError, match=r"line 2: it has the token '<tool>'"):
        sft(folder, tiny.write(tmp_path / "b.jsonl", [{"text": "a b"}, {"text": "a <tool>"}]))


@pytest.mark.parametrize(
    ("config", "has_base"),
    [({"rms_norm_eps": 0.1}, True), ({"rms_norm_eps": 1e-6, "attention_dropout": 0.1}, False)],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_takes_along_a_base_that_config_has_changed(config, has_base, params, tmp_path):
    training = sft(**params, lora={}, config=config)
    network = tiny.load_weights(training.model(), training.weights)
    folder = train_and_write(network, tmp_path / "out", training.weights)
    assert_computes_as(AutoModelForCausalLM.from_pretrained(folder), network)
    assert (folder / "model.safetensors").exists() == has_base
    named = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert (named or None) == (None if has_base else params["model"])


@pytest.mark.parametrize(
    "lora",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [1, 2]}],
    ids=str,
)
def test_an_adapter_is_built_without_reading_its_base(lora, params, monkeypatch):
    monkeypatch.delattr(loading, "read_whole")
    training = call_entrypoint("autostage.runtime.huggingface:sft", params | {"lora": lora})
    deferred = build_deferred(training.model, 0)
    assert deferred.can_reinitialize and deferred.attributes_exact
    files = loading.WeightFiles(training.weights, deferred.model)
    drawn = [name for name, _ in deferred.model.named_parameters() if name not in files]
    assert drawn and all(".lora_A." in name or ".lora_B." in name for name in drawn)


def save_family(family, folder):
    sizes = {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 16} | tiny.SIZES
    sizes = {"hidden_size": 32, "num_attention_heads": 4} if family == "falcon" else sizes
    config = AutoConfig.for_model(family, vocab_size=500, num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "excluded", "wrapped"),
    [
        ("llama4_text", None, {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}),
        ("llama4_text", ".*[nep]_proj", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("phimoe", ["o_proj"], {"q_proj", "k_proj", "v_proj"}),
        ("falcon", None, {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
    ],
)
def test_all_linear_takes_the_layers_that_peft_can_wrap(family, excluded, wrapped, params, tmp_path):
    from peft import AutoPeftModelForCausalLM

    lora = {"target_modules": "all-linear", "exclude_modules": excluded}
    params |= {"model": save_family(family, tmp_path / "base"), "lora": lora}
    training = call_entrypoint("autostage.runtime.huggingface:sft", params)
    deferred = build_deferred(training.model, 0)
    assert deferred.can_reinitialize and deferred.attributes_exact
    assert {name.rpartition(".")[2] for name in deferred.model.targeted_module_names} == wrapped
    network = sft(**params).model()
    pieces = [TensorPiece.whole(name, weight) for name, weight in network.named_parameters()]
    loading.WeightFiles(training.weights, network).read_into(pieces)
    folder = train_and_write(network, tmp_path / "out", training.weights)
    assert_computes_as(AutoPeftModelForCausalLM.from_pretrained(folder), network)


def test_a_router_among_the_targets_is_named_with_a_remedy_that_trains_it(params, tmp_path):
    params["model"] = save_family("llama4_text", tmp_path / "base")
    with pytest.raises(UserError, match=r"a Llama4Router.* add router.weight to lora.target_parameters"):
        sft(**params, lora={"target_modules": ["q_proj", "router"]}).model()
    training = sft(**params, lora={"target_modules": ["q_proj"], "target_parameters": ["router.weight"]})
    training.loss(network := training.model(), training.collate_fn([training.dataset[0]]))["loss"].backward()
    assert next(w for name, w in network.named_parameters() if "router.lora_B" in name).grad.any()


def test_numbers_are_taken_as_yaml_and_kubernetes_deliver_them(params):
    given = {"lr": "2e-4", "warmup_steps": 0.2, "schedule": "linear", "max_length": 64.0}
    lora, config = {"lora_dropout": "5e-2", "r": 4.0}, {"attention_dropout": 0, "rms_norm_eps": "1e-4"}
    training = configured(sft(**params, **given, lora=lora, config=config), steps=None, epochs=2.5)
    network = training.model()
    assert (network.config.rms_norm_eps, network.active_peft_config.lora_dropout) == (1e-4, 0.05)
    scheduler = training.scheduler(training.optimizer(list(network.named_parameters())))
    assert scheduler.base_lrs == [2e-4]
    assert [scheduler.lr_lambdas[0](step) for step in (1, 2, 6, 10)] == [0.5, 1, 0.5, 0]


@pytest.mark.parametrize(
    ("lora", "precision", "frozen"),
    [
        ({"modules_to_save": ["norm"]}, "bf16", {torch.bfloat16}),
        ({}, "bf16", {torch.bfloat16}),
        ({}, "fp32", {torch.float32}),
        (None, "bf16", set()),
    ],
)
def test_only_frozen_weights_stay_in_bf16(lora, precision, frozen, params, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model("narrow", torch.bfloat16)
    network = configured(sft("narrow", params["data"], lora=lora), precision=precision).model()
    assert {weight.dtype for weight in network.parameters() if weight.requires_grad} == {torch.float32}
    assert {weight.dtype for weight in network.parameters() if not weight.requires_grad} == frozen
    assert lora is None or network.active_peft_config.base_model_name_or_path == str(tmp_path / "narrow")


def test_a_bf16_job_is_verified_with_fp32_weights(params, tmp_path):
    params |= {"model": tiny.save_model(tmp_path / "narrow", torch.bfloat16), "lora": {}}
    settings = {"steps": 1, "globalBatchSize": 2, "precision": "bf16"}
    training = configured(call_for_trial("autostage.runtime.huggingface:sft", params, settings))
    assert {weight.dtype for weight in training.model().parameters()} == {torch.float32}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba", "bloom", "lfm2"])
def test_packing_is_refused_for_a_model_that_would_mix_documents(family):
    layers = {"layer_types": ["full_attention", "conv"]} if family == "lfm2" else {}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **layers)
    if family in ("llama", "gpt2"):
        require_isolation(config)
    else:
        with pytest.raises(UserError, match=f"this {family} model .* set packing to false"):
            require_isolation(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("fp32", torch.float32, 1e-5), ("bf16", torch.bfloat16, 2e-3)]
)
def test_a_bf16_model_is_saved_as_it_was_evaluated(precision, dtype, tolerance, tmp_path):
    rows = [{"messages": row["messages"][:3]} for row in tiny.rows("messages", 25)]
    params = {"model": tiny.save_model(tmp_path / "narrow", torch.bfloat16), "lr": 1e-3}
    params |= {"data": tiny.write(tmp_path / "a.jsonl", rows[:20])}
    params |= {"eval_data": tiny.write(tmp_path / "b.jsonl", rows[20:])}
    (output := tmp_path / "run").mkdir()
    harness.train(
        tiny.job("sft", params, training={"precision": precision}, replicas=2, sharded=True), output
    )
    loaded, tokenizer = (
        kind.from_pretrained(output / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert loaded.dtype == dtype and loaded.generation_config.eos_token_id == [0, 2]
    expected = held_out_loss(loaded.float(), tokenizer, params["eval_data"])
    assert harness.read_metrics(output)[-1]["eval_loss"] == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_the_example_tunes_smollm2_on_two_stages_and_peft_loads_the_adapter(tmp_path):
    from peft import PeftModel

    files, job = yaml.safe_load_all((harness.ROOT / "manifests/examples/sft.yaml").read_text())
    job["spec"]["training"] |= {"epochs": 1}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump_all([files, job]))
    command = [sys.executable, "-m", "autostage.cli", "run", "job.yaml", "--output", "run", "--no-measure"]
    subprocess.run(command, cwd=tmp_path, check=True)

    name, adapter = job["spec"]["params"]["model"], tmp_path / "run/model"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == name
    (held_out := tmp_path / "held-out.jsonl").write_text(files["data"][job["spec"]["params"]["eval_data"]])
    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(adapter),
    )
    before = held_out_loss(base, tokenizer, held_out)
    after = held_out_loss(PeftModel.from_pretrained(base, adapter), tokenizer, held_out)
    assert harness.read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(after, rel=1e-4)
    assert after < 0.95 * before
