"""A model's folder is what its library's `save_pretrained` writes, and loses nothing."""

import json

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from autostage.runtime.checkpoint.models import shards
from autostage.runtime.checkpoint.models.describing import describe
from autostage.runtime.checkpoint.models.finishing import write_other_files
from autostage.runtime.model.deferred_init import build_deferred, state_tensors
from autostage.runtime.model.stored_dtypes import keep_stored_dtypes
from autostage.runtime.model.with_reference import WithReference
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.weights import random_init
from autostage.runtime.weights.loading import WeightFiles, read_state_dict, with_stored_state
from autostage.runtime.weights.origins import Origins
from tests.runtime.jobs import zoo
from tests.runtime.jobs.saved_models import new_model, save_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(6)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def unloaded(folder, **options):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **options)


def lora(model, **options):
    return get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, **options}))


def train_and_write(model, folder, weights=None):
    """Does in one process what the ranks do."""
    origins, tensors = Origins(model, weights, folder, False), state_tensors(model)
    layout = describe(model, origins)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(torch.randn_like(weight) / 10)
    unchanged = set()
    for name in origins.in_base.intersection(origins.watched):
        origins.of[name].source.read([0] * tensors[name].ndim, read := tensors[name] * 0, lambda: None)
        unchanged |= {name} if read.equal(tensors[name]) else set()
    layout, like = layout.as_trained(unchanged, {}), {n: t.to("meta") for n, t in tensors.items()}
    folder.mkdir()
    shards.write_alone(folder, layout, like, lambda name: tensors[name].detach())
    write_other_files(folder, layout.files, {})
    return folder


def contents(folder):
    """Each JSON document and each folder's tensors, however they are sharded."""
    found = {}
    for file in filter(lambda file: file.is_file() and "index" not in file.name, folder.rglob("*")):
        name = str(file.relative_to(folder))
        if file.suffix == ".safetensors":
            found.setdefault(name.removesuffix(file.suffix).partition("-")[0], {}).update(load_file(file))
        else:
            found[name] = json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()
    return found


def assert_same_folders(actual, expected):
    actual, expected = contents(actual), contents(expected)
    assert actual.keys() == expected.keys()
    for name, content in expected.items():
        if name.endswith("model"):
            torch.testing.assert_close(actual[name], content, rtol=0, atol=0)
        else:
            assert actual[name] == content


def assert_computes_as(loaded, model):
    torch.testing.assert_close(loaded.eval()(IDS).logits, model.eval()(IDS).logits)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize("load", [pretrained, unloaded])
def test_a_hugging_face_model_is_saved_as_it_saves_itself(family, load, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 40_000)
    model = load(save_base(tmp_path / "base", family, torch.bfloat16))
    config = model.config.to_dict()
    folder = train_and_write(model, tmp_path / "ours")
    assert model.config.to_dict() == config
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(folder, tmp_path / "theirs")
    sizes = [sum(t.nbytes for t in load_file(file).values()) for file in folder.glob("*.safetensors")]
    assert len(sizes) > 1 and max(sizes) <= 40_000
    for state in (read_state_dict(folder), pretrained(folder).state_dict()):
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", "gpt2", "resnet", "t5", "vit"])
def test_so_are_other_architectures(family, tmp_path):
    model = getattr(zoo, family)().model()
    folder = train_and_write(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(folder, tmp_path / "theirs")
    torch.testing.assert_close(read_state_dict(folder), dict(model.state_dict()), rtol=0, atol=0)


def test_a_model_that_trains_in_fp32_keeps_the_dtype_and_generation_config_of_its_files(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    model = keep_stored_dtypes(unloaded(base, dtype=torch.float32))
    folder = train_and_write(WithReference(model, unloaded(base)), tmp_path / "ours", base)
    expected = pretrained(base)
    expected.load_state_dict(model.state_dict())
    expected.save_pretrained(tmp_path / "theirs")
    assert_same_folders(folder, tmp_path / "theirs")


def resized(model):
    model.resize_token_embeddings(610, mean_resizing=False)
    return lora(model)


def with_two(model):
    model = lora(model, modules_to_save=["norm"])
    model.add_adapter("other", LoraConfig(r=3, target_modules=["o_proj"]))
    return model


def by_transformers(model):
    model.add_adapter(LoraConfig(r=2, modules_to_save=["norm"]))
    return model


ADAPTERS = {
    "lora": lambda model: lora(model, target_modules="all-linear"),
    "no task": lambda model: lora(model, task_type=None),
    "dora": lambda model: lora(model, use_dora=True, modules_to_save=["lm_head"]),
    "embeddings": lambda model: lora(model, target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda model: lora(model, trainable_token_indices=[1, 2]),
    "ia3": lambda model: get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM")),
    "resized": resized,
    "two": with_two,
    "transformers": by_transformers,
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_saved_as_it_saves_itself(kind, base, tmp_path):
    model = ADAPTERS[kind](pretrained(base))
    folder = train_and_write(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(folder, tmp_path / "theirs")
    again = ADAPTERS[kind](pretrained(base))
    assert not again.load_state_dict(read_state_dict(folder), strict=False).unexpected_keys
    assert_computes_as(again, model)


def with_trained_norm(model):
    model = lora(model)
    model.get_base_model().model.norm.requires_grad_()
    model.get_base_model().model.layers[0].self_attn.q_proj.base_layer.requires_grad_()
    return model


@pytest.mark.parametrize("adapt", [with_trained_norm, lambda model: lora(model, init_lora_weights="pissa")])
def test_an_adapter_takes_along_what_has_changed_in_its_base(adapt, base, tmp_path):
    folder = train_and_write(model := adapt(pretrained(base)), tmp_path / "ours")
    assert not any("embed_tokens" in key for key in load_file(folder / "adapter_model.safetensors"))
    assert_computes_as(PeftModel.from_pretrained(pretrained(base), folder), model)
    assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)
    assert_computes_as(pretrained(folder), model)


@pytest.mark.parametrize("adapt", [lora, by_transformers, lambda m: lora(m, init_lora_weights="pissa")])
def test_a_base_without_a_name_is_saved_beside_its_adapter(adapt, tmp_path):
    folder = train_and_write(model := adapt(new_model()), tmp_path / "ours")
    assert_computes_as(pretrained(folder), model)
    model.load_state_dict(read_state_dict(folder), strict=True)


def test_the_base_is_named_after_the_weights_that_it_was_given(base, tmp_path):
    model = lora(new_model())
    WeightFiles(base, model).read_into([TensorPiece.whole(n, t) for n, t in state_tensors(model).items()])
    folder = train_and_write(model, tmp_path / "ours", base)
    assert not (folder / "config.json").exists()
    assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)


def filled(factory, weights):
    torch.manual_seed(0)
    model = with_stored_state(factory, weights)()
    files = WeightFiles(weights, model)
    files.read_into([TensorPiece.whole(name, tensor) for name, tensor in state_tensors(model).items()])
    assert not files.notes()
    return model


@pytest.mark.parametrize(
    ("family", "adapt"),
    [
        *(("Llama", ADAPTERS[kind]) for kind in ("dora", "tokens", "two", "transformers")),
        ("Llama", lambda model: lora(model, init_lora_weights="pissa")),
        ("Llama", lambda model: WithReference(model, unloaded(model.name_or_path))),
        ("Mixtral", lambda model: lora(model, target_modules=["q_proj"])),
    ],
)
def test_weights_give_a_wrapped_model_the_values_that_from_pretrained_does(family, adapt, tmp_path):
    base = save_base(tmp_path, family, torch.bfloat16)
    actual, expected = filled(lambda: adapt(unloaded(base)), base), adapt(pretrained(base))
    if isinstance(expected, WithReference):
        expected.reference = pretrained(base)
    for key, value in expected.state_dict().items():
        assert "lora_A" in key or actual.state_dict()[key].equal(value), key


@pytest.mark.parametrize("kind", ["dora", "two", "transformers"])
def test_training_goes_on_from_a_saved_adapter(kind, base, tmp_path):
    model = ADAPTERS[kind](pretrained(base))
    folder = train_and_write(model, tmp_path / "ours")
    again = with_stored_state(lambda: ADAPTERS[kind](pretrained(base)), folder)()
    WeightFiles(folder, again).read_into([TensorPiece.whole(n, t) for n, t in state_tensors(again).items()])
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    assert_computes_as(filled(lambda: PeftModel.from_pretrained(unloaded(base), folder), base), model)


def test_the_adapters_of_a_bf16_base_are_drawn_without_the_whole_model(monkeypatch):
    def factory():
        model = new_model(hidden_size=512, intermediate_size=512, num_hidden_layers=2, dtype=torch.bfloat16)
        return lora(model, r=64)

    torch.manual_seed(0)
    whole = {name: weight for name, weight in factory().named_parameters() if weight.requires_grad}
    pieces = [TensorPiece.whole(name, torch.empty_like(weight)) for name, weight in whole.items()][:3]
    monkeypatch.delattr(random_init, "build_materialized")
    deferred = build_deferred(factory, 0)
    random_init.initialize_pieces(factory, 0, deferred, pieces, pieces)
    assert deferred.attributes_exact and all(piece.values.equal(whole[piece.key]) for piece in pieces)
