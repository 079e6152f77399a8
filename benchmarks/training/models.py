"""The benchmark's models. Each is a list of layers, so that it can also be split by hand."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autostage.runtime import Training
from benchmarks.training.turns import take_turns

WIDTH, HEADS, LENGTH = 256, 4, 128


class Embedding(nn.Module):
    """Token and position embeddings."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions.weight


class GPTBlock(nn.Module):
    """A transformer block as in GPT-2."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            t.view(*x.shape[:2], HEADS, -1).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, 2)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LlamaBlock(nn.Module):
    """RMSNorm, rotary positions, grouped queries and a gated MLP."""

    cos: Tensor
    sin: Tensor

    def __init__(self, hidden: int = 704) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH // n, bias=False) for n in (1, 2, 2, 1))
        self.gate, self.up = (nn.Linear(WIDTH, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, WIDTH, bias=False)
        frequencies = 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        angles = torch.outer(torch.arange(LENGTH), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            f(normed).view(*x.shape[:2], -1, WIDTH // HEADS).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(convolution(inputs, outputs), nn.ReLU(), convolution(outputs, outputs), nn.ReLU())


class Residual(nn.Module):
    """A ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, stride), nn.ReLU(), convolution(outputs, outputs)
        )
        self.shortcut = convolution(inputs, outputs, stride, 1) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class Down(nn.Module):
    """The U-Net's layers pass on a tuple: the skip connections so far, then the current features."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = double_convolution(inputs, outputs)

    def forward(self, stack: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if isinstance(stack, Tensor):
            return (self.body(stack),)
        return (*stack, self.body(F.max_pool2d(stack[-1], 2)))


class Up(nn.Module):
    """One level of a U-Net's decoder."""

    def __init__(self, inputs: int, classes: int | None = None) -> None:
        super().__init__()
        self.grow, self.body = (
            nn.ConvTranspose2d(inputs, inputs // 2, 2, 2),
            double_convolution(inputs, inputs // 2),
        )
        self.head = nn.Conv2d(inputs // 2, classes, 1) if classes else None

    def forward(self, stack: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        *rest, skip, x = stack
        x = self.body(torch.cat([self.grow(x), skip], 1))
        return self.head(x) if self.head else (*rest, x)


def _language_layers(block: Callable[[], nn.Module], count: int, vocabulary: int) -> list[nn.Module]:
    rotary = block is LlamaBlock
    embedding = nn.Embedding(vocabulary, WIDTH) if rotary else Embedding(vocabulary)
    head = nn.Sequential(
        (nn.RMSNorm if rotary else nn.LayerNorm)(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)
    )
    return [embedding, *(block() for _ in range(count)), head]


def _resnet_layers() -> list[nn.Module]:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Sequential(convolution(3, 64, 2, 7), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100))
    return [stem, *map(Residual, widths, widths[1:]), head]


def _unet_layers() -> list[nn.Module]:
    return [Down(3, 16), Down(16, 32), Down(32, 64), Down(64, 128), Up(128), Up(64), Up(32, classes=8)]


def _token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@dataclass(frozen=True)
class Case:
    """One benchmark model: its layers, a sample's factory, its loss and its batch size."""

    layers: Callable[[], list[nn.Module]]
    sample: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]
    batch_size: int

    def dataset(self) -> list[tuple[Tensor, Tensor]]:
        torch.manual_seed(1)
        return [self.sample() for _ in range(2 * self.batch_size)]


def _text(vocabulary: int) -> Callable[[], Any]:
    return lambda: tuple(torch.randint(vocabulary, (2, LENGTH)))


CASES = {
    # Its output head is 40% of the FLOPs.
    "gpt": Case(lambda: _language_layers(GPTBlock, 4, 8960), _text(8960), _token_loss, 16),
    # Its head is 18%, about as in the Llama-like models of 0.1 to 1 billion parameters.
    "llama": Case(lambda: _language_layers(LlamaBlock, 6, 4096), _text(4096), _token_loss, 16),
    "resnet": Case(
        _resnet_layers, lambda: (torch.randn(3, 64, 64), torch.randint(100, ())), F.cross_entropy, 64
    ),
    "unet": Case(
        _unet_layers, lambda: (torch.randn(3, 64, 64), torch.randint(8, (64, 64))), F.cross_entropy, 32
    ),
}


def optimizer(
    parameters: Iterable[Any], referee: str, updates_per_step: int = 1, fused: bool | None = None
) -> torch.optim.Optimizer:
    """A job leaves `fused` unset, as a user would, and Autostage then chooses the fused kernel."""
    return take_turns(torch.optim.AdamW(parameters, lr=1e-4, fused=fused), referee, updates_per_step)


def job(name: str, referee: str) -> Training:
    case = CASES[name]
    return Training(
        model=lambda: nn.Sequential(*case.layers()),
        dataset=case.dataset(),
        optimizer=lambda named: optimizer(named, referee),
        loss=lambda model, batch: case.loss(model(batch[0]), batch[1]),
    )
