"""Factories that give their large weights values in every way that we know of."""

import torch
import transformers
from torch import nn

from tests.runtime.jobs.regressions import Wide

SIZE = 131
_SMALL_TRANSFORMER = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}


def _layers(initialise):
    model = nn.Sequential(*(nn.Linear(SIZE, SIZE) for _ in range(3)))
    with torch.no_grad():
        for layer in model:
            initialise(layer)
    return model


def llama():
    settings = {**_SMALL_TRANSFORMER, "num_attention_heads": 4, "vocab_size": 301, "pad_token_id": 150}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=301, n_embd=128, n_layer=2, n_head=4)
    )


def vit():
    settings = {**_SMALL_TRANSFORMER, "num_attention_heads": 4, "image_size": 32}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**settings))


def resized_embeddings():
    model = llama()
    model.resize_token_embeddings(320, mean_resizing=False)
    return model


def truncated():
    return Wide("truncated")


def transposed_copy():
    return Wide("copied")


def copied_layers():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)


def scaled_afterwards():
    model = nn.ParameterList([nn.Parameter(torch.randn(SIZE, SIZE) * 0.1) for _ in range(3)])
    for weight in model:
        weight.data.mul_(0.5).add_(torch.ones(SIZE))
        weight.data[50] = 0
        weight.data[40:90].normal_()
    return model


def assigned():
    return _layers(lambda layer: setattr(layer.weight, "data", torch.rand(SIZE, SIZE)))


def orthogonal():
    return _layers(lambda layer: nn.init.orthogonal_(layer.weight))


def own_generator():
    generator = torch.Generator().manual_seed(1)
    return _layers(lambda layer: layer.weight.normal_(generator=generator))


def converted():
    return nn.Sequential(llama().bfloat16(), nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last))


def other_dtypes():
    dtypes = torch.float64, torch.bfloat16, torch.float16
    return nn.Sequential(*(kind(299, SIZE, dtype=d) for d in dtypes for kind in (nn.Linear, nn.Embedding)))


def normalised():
    return _layers(lambda layer: layer.weight.div_(layer.weight.norm(dim=0)))


def through_numpy():
    return _layers(lambda layer: layer.weight.detach().numpy().sort())


def written_through_its_source():
    values = torch.randn(SIZE, SIZE)
    model = nn.ParameterList([nn.Parameter(values)])
    values.mul_(2)
    return model


def aliased():
    model = _layers(lambda layer: None)
    model[1].weight = nn.Parameter(model[0].weight.data)
    nn.init.normal_(model[1].weight)
    return model


def computed_from_an_earlier_one():
    model = orthogonal()
    model[2].weight.data.copy_(model[0].weight.data.T)
    return model


BY_PIECES = [
    *(Wide, llama, gpt2, vit, resized_embeddings, truncated, copied_layers, scaled_afterwards),
    *(assigned, orthogonal, own_generator, converted, other_dtypes, normalised, transposed_copy),
]
WHOLE = [through_numpy, written_through_its_source, aliased, computed_from_an_earlier_one]
"""A rank builds these whole."""
