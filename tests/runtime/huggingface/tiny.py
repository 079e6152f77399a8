"""A tiny chat model and rows for it, made without the network."""

import json
import random
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from autostage.runtime.model.with_reference import WithReference
from tests.runtime import harness

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
"""Real models' templates. Beside most is a version in which TRL has marked the assistant's turns."""
WORDS = ["the", "value", "of", "an", "object", "is", "assigned", "to", "target", "list", "naïve", "猫"]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([topics["assignment"], "assistant user system " * 50], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template("smollm2")
    )


def save_model(folder, dtype=torch.float32):
    config = LlamaConfig(
        vocab_size=500, num_hidden_layers=2, initializer_range=0.1, eos_token_id=0, bos_token_id=None, **SIZES
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def say(role, content):
    return {"role": role, "content": content}


def rows(kind, count, seed=0):
    """`kind` names the fields. With "chat" before it, their values are messages."""
    generator = random.Random(seed)

    def words():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 9)))

    def row():
        if kind == "messages":
            turns = ["user", "assistant"] * generator.randint(1, 2)
            return {"messages": [say(role, words()) for role in ["system", *turns]]}
        if kind == "text":
            return {"text": words() + "\n" + words()}
        answers = ["chosen", "rejected"] if kind.endswith("pairs") else ["completion"]
        if kind.startswith("chat"):
            return {"prompt": [say("user", words())]} | {
                name: [say("assistant", words())] for name in answers
            }
        # Some answers go on with the prompt's last word.
        return {"prompt": words()} | {name: generator.choice(["", " "]) + words() for name in answers}

    return [row() for _ in range(count)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def job(recipe, params, **settings):
    assignment = harness.job("x:y", params, **settings)
    assignment.spec.entrypoint = f"autostage.runtime.huggingface:{recipe}"
    return assignment


def samples(dataset):
    """Each sample's documents, as lists of tokens and of labels."""
    return [
        [
            (tokens.tolist(), [t if on else -100 for t, on in zip(tokens, labelled, strict=True)])
            for tokens, labelled in sample
        ]
        for sample in dataset
    ]


def load_weights(network, folder):
    """Does for a plain loop what `Training.weights` does for a job."""
    stored = load_file(Path(folder, "model.safetensors"))
    for part in network.children() if isinstance(network, WithReference) else [network]:
        for name, weight in part.named_parameters():
            key = name.removeprefix("base_model.model.").replace(".base_layer", "")
            if key in stored:
                weight.data.copy_(stored[key])
    return network
