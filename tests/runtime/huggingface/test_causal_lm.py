"""The entrypoint for plain text, on a model in a folder."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast

from autostage.api.errors import UserError
from autostage.runtime import Training
from autostage.runtime.huggingface import causal_lm
from autostage.runtime.huggingface.data import text_windows
from autostage.runtime.model.deferred_init import build_materialized
from tests.runtime import harness
from tests.runtime.huggingface import tiny


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Mixtral, because its experts are stored under other names than the model has for them."""
    folder = tmp_path_factory.mktemp("pretrained")
    (folder / "text.txt").write_text(topics["assert"])
    words = {word: index for index, word in enumerate(["?", *sorted(set(topics["assert"].split()) - {"?"})])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=300, num_hidden_layers=2, num_local_experts=2, **sizes)
    MixtralForCausalLM(config).save_pretrained(folder)
    ids = torch.tensor([words[word] for word in topics["assert"].split()])
    return {"model": str(folder), "text": str(folder / "text.txt"), "sequence_length": 8}, ids


def test_a_folder_is_fine_tuned_and_loads_again(files, tmp_path):
    params, ids = files
    assignment = harness.job(
        "x:y", {**params, "optimizer": "sgd", "lr": 0.1, "eval_text": params["text"]}, stages=2
    )
    assignment.spec.entrypoint = "autostage.runtime.huggingface:causal_lm"
    losses = harness.train(assignment, tmp_path).losses
    plain = Training(
        lambda: AutoModelForCausalLM.from_pretrained(params["model"]),
        [{"input_ids": window, "labels": window} for window in ids.unfold(0, 8, 8)],
        lambda named: torch.optim.SGD(named, lr=0.1, momentum=0.9),
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    harness.assert_matches(
        harness.Result(losses, loaded.state_dict()), harness.plain(assignment, training=plain)
    )
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] < losses[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"text": "nowhere.txt"}, "nowhere.txt cannot be read"),
        ({"sequence_length": 4000}, "one sample takes 4000"),
        ({"sequence_length": 1}, "must be from 2 to"),
        ({"optimizer": "adam"}, "use adamw or sgd"),
        ({"config": {"dropuot": 0}}, "no setting 'dropuot'"),
        ({"model": "/no/such/folder"}, "is not a folder"),
    ],
)
def test_a_mistake_in_the_params_is_named(change, words, files, cache):
    with pytest.raises(UserError, match=words):
        causal_lm(**files[0] | change)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.txt"])
def test_rows_of_data_are_sent_to_sft(name, files, tmp_path):
    with pytest.raises(UserError, match=r"holds rows of data.*huggingface:sft"):
        causal_lm(**files[0] | {"text": tiny.write(tmp_path / name, tiny.rows("messages", 9))})


def like_llama_2():
    """Its tokens span words, and it puts a space before the text."""
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator(topics["assignment"].split("\n\n"), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make_tokenizer", [tiny.tokenizer, like_llama_2])
def test_the_samples_are_those_of_the_whole_text_tokenized_at_once(
    make_tokenizer, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(text_windows, "_PIECE_CHARACTERS", 600)
    monkeypatch.setattr(text_windows, "_PIECES_IN_A_BLOCK", 3)
    text = topics["assignment"] + " " * 1501 + "7" * 1300 + "猫。\n" * 500 + "the<|endoftext|>of " * 99
    (path := tmp_path / "text.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    folder, tokenizer = tiny.save_model(tmp_path / "model"), make_tokenizer()
    tokenizer.save_pretrained(folder)
    expected = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"]).unfold(0, 7, 7)
    assert torch.stack([sample["input_ids"] for sample in causal_lm(folder, path, 7).dataset]).equal(expected)
    assert len(list(cache.glob("*/*/*.safetensors"))) > 5


def test_a_pretrained_part_trains_unless_it_is_frozen(files):
    def factory():
        student, teacher = (AutoModelForCausalLM.from_pretrained(files[0]["model"]) for _ in range(2))
        return torch.nn.ModuleList([student, teacher.requires_grad_(False)])

    assert [part.training for part in build_materialized(factory, 0)] == [True, False]
