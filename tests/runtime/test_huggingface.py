"""The built-in entrypoint, on a model in a folder."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast

from autostage.api.errors import UserError
from autostage.runtime import Training
from autostage.runtime.huggingface import causal_lm
from autostage.runtime.model.deferred_init import build_materialized
from tests.runtime import harness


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
def test_a_mistake_in_the_params_is_named(change, words, files):
    with pytest.raises(UserError, match=words):
        causal_lm(**files[0] | change)


def test_a_pretrained_part_trains_unless_it_is_frozen(files):
    def factory():
        student, teacher = (AutoModelForCausalLM.from_pretrained(files[0]["model"]) for _ in range(2))
        return torch.nn.ModuleList([student, teacher.requires_grad_(False)])

    assert [part.training for part in build_materialized(factory, 0)] == [True, False]
