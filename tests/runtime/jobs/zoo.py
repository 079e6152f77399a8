"""Small, unmodified models, as entrypoints. A job's ConfigMap can hold this file as it is."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training

VOCABULARY, LENGTH, SAMPLES = 96, 12, 40


def sgd(named):
    return torch.optim.SGD([p for _, p in named], lr=0.05, momentum=0.9)


def tokens(seed=1):
    return torch.randint(3, VOCABULARY, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(seed))


def padded_text():
    """Each sample has its own number of real labels, so equal micro-batch weights would be wrong."""
    samples = []
    for index, ids in enumerate(tokens()):
        mask = (torch.arange(LENGTH) < 3 + index * 5 % (LENGTH - 2)).long()
        samples.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return samples


def images(size=16):
    generator = torch.Generator().manual_seed(2)
    pixels = torch.randn(SAMPLES, 3, size, size, generator=generator)
    return list(zip(pixels, torch.randint(0, 5, (SAMPLES,), generator=generator), strict=True))


def labelled_images(size):
    return [{"pixel_values": x, "labels": y} for x, y in images(size)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=VOCABULARY, n_positions=32, n_embd=32, n_layer=2, n_head=4)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
    config.bos_token_id = config.eos_token_id = 0
    return Training(lambda: GPT2LMHeadModel(config), padded_text(), sgd)


def _encoder_sizes():
    return {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def bert():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=VOCABULARY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **_encoder_sizes()
    )
    return Training(lambda: BertForMaskedLM(config), padded_text(), sgd)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    config.dropout_rate, config.decoder_start_token_id = 0.0, 0
    return Training(lambda: T5ForConditionalGeneration(config), padded_text(), sgd)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **_encoder_sizes())
    return Training(lambda: LlamaForCausalLM(config), padded_text(), sgd)


def mixtral(balanced=False):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, num_local_experts=4, **_encoder_sizes()
    )
    config.output_router_logits, config.router_aux_loss_coef = balanced, 0.1
    return Training(lambda: MixtralForCausalLM(config), padded_text(), sgd)


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=16, patch_size=4, num_labels=5, **_encoder_sizes())
    return Training(lambda: ViTForImageClassification(config), labelled_images(16), sgd)


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type="basic", num_labels=5
    )
    return Training(lambda: ResNetForImageClassification(config), labelled_images(32), sgd)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 24)
        self.encoder = nn.LSTM(24, 24, num_layers=2, batch_first=True)
        self.decoder = nn.LSTM(24, 24, num_layers=2, batch_first=True)
        self.head = nn.Linear(48, VOCABULARY)

    def forward(self, source, target):
        memory, state = self.encoder(self.embed(source))
        decoded, _ = self.decoder(self.embed(target[:, :-1]), state)
        context = (decoded @ memory.transpose(1, 2)).softmax(-1) @ memory
        logits = self.head(torch.cat([decoded, context], -1))
        return F.cross_entropy(logits.transpose(1, 2), target[:, 1:])


def lstm():
    return Training(Translator, list(zip(tokens(1), tokens(2), strict=True)), sgd)


def convolution(inputs, outputs, size=3):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([convolution(3, 8), convolution(8, 16)])
        self.middle = convolution(16, 32)
        self.grow = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.up = nn.ModuleList([convolution(32, 16), convolution(16, 8)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def unet():
    return Training(UNet, images(), sgd, loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[0]))


class InceptionBlock(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.branches = nn.ModuleList(
            [
                convolution(inputs, 4, 1),
                nn.Sequential(convolution(inputs, 4, 1), convolution(4, 4, 3)),
                nn.Sequential(convolution(inputs, 4, 1), convolution(4, 4, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), convolution(inputs, 4, 1)),
            ]
        )

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


def inception():
    def model():
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)]
        return nn.Sequential(convolution(3, 8), InceptionBlock(8), InceptionBlock(16), *head)

    return Training(model, images(), sgd, loss=classify)


class TwoTowers(nn.Module):
    """Scores a query against an item. The towers share nothing until their product."""

    def __init__(self, width, layers):
        super().__init__()

        def tower():
            body = (module for _ in range(layers) for module in (nn.Linear(width, width), nn.GELU()))
            return nn.Sequential(nn.Embedding(VOCABULARY, width), *body, nn.LayerNorm(width))

        self.queries, self.items = tower(), tower()

    def forward(self, query, item, relevant):
        scores = (self.queries(query) * self.items(item)).mean((1, 2))
        return F.binary_cross_entropy_with_logits(scores, relevant)


def two_towers(width=16, layers=2):
    samples = list(zip(tokens(1), tokens(2), (tokens(3)[:, 0] % 2).float(), strict=True))
    return Training(lambda: TwoTowers(width, layers), samples, sgd)


def job(family, **params):
    return globals()[family](**params)


BRANCHED = ["two_towers", "inception", "unet"]
FAMILIES = ["gpt2", "bert", "t5", "llama", "vit", "resnet", "mixtral", "lstm", "unet", "inception"]
