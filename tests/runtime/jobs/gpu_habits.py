"""Jobs as people write them for a GPU."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autostage.runtime import Training
from tests.runtime.jobs import zoo

WIDTH, CLASSES = 32, 5


def _points(dtype=torch.float32):
    generator = torch.Generator().manual_seed(3)
    points = (3 * torch.randn(40, 6, WIDTH, generator=generator)).to(dtype)
    return list(zip(points, torch.randint(CLASSES, (40,), generator=generator), strict=True))


class Rotation(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, angles):
        return angles * 37.0

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        return gradient * 37.0


class Islands(nn.Module):
    """Large angles come out of each way to ask for fp32. Rounded to bf16, their sines are noise."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.expert, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.register_buffer("rates", torch.linspace(1, 50, WIDTH)[None])
        self.register_buffer("positions", torch.arange(100.0, 106.0)[:, None])

    @torch.autocast("cuda", enabled=False)
    def decorated(self):
        return self.positions @ (self.rates / 3)

    def forward(self, x):
        x = self.norm(self.first(x))
        with torch.autocast("cuda", enabled=False):
            named = self.positions @ self.rates
        with torch.autocast(x.device.type, enabled=False):
            asked = self.positions @ (self.rates / 2)
        custom = Rotation.apply((self.positions / 100) @ self.rates)
        x = x * (named.sin() + asked.sin() + self.decorated().sin() + custom.sin())
        x = self.norm(self.first(x))
        chosen = torch.arange(0, 6, 2, device=x.device)
        routed = torch.zeros_like(x).index_add_(1, chosen, self.expert(x[:, chosen]).to(x.dtype))
        return self.head((x + routed).sum(1))


def islands():
    return Training(Islands, _points(), zoo.sgd, zoo.classify)


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain = torch.linspace(0.5, 1.5, WIDTH, device=device)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x * self.gain))) * (0.5 if x.is_cuda else 2.0)


def placed(by_hand=False):
    """`by_hand` puts every tensor on the GPU, as plain PyTorch needs. Otherwise some stay on the host."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    somewhere = device if by_hand else "cpu"
    class_weights = torch.linspace(0.5, 2, CLASSES, device=somewhere)
    shift = torch.linspace(-1, 1, WIDTH).cuda()
    teacher = nn.Linear(WIDTH, CLASSES).requires_grad_(False).to(device)

    def model():
        return nn.Sequential(Block(somewhere), Block(somewhere), nn.Linear(WIDTH, CLASSES)).to(device)

    def loss(net, batch):
        x, labels = batch[0].to(device), batch[1].cuda()
        x = x + shift + torch.arange(6, device=somewhere)[:, None] / 6 + torch.ones(WIDTH, device="cuda:0")
        if torch.cuda.is_available():
            x = x / 4
        logits = net(x).mean(1)
        return F.cross_entropy(logits, labels, class_weights) + F.mse_loss(logits, teacher(x).mean(1))

    def collate(samples):
        return [torch.stack(column).to(device) for column in zip(*samples, strict=True)]

    return Training(model, _points(), zoo.sgd, loss, collate, eval_dataset=_points()[:4])


def placed_without_a_graph(by_hand=False):
    training = placed(by_hand)

    def loss(net, batch):
        return training.loss(net, batch) if batch[0].abs().sum() > 0 else None

    return replace(training, loss=loss)


def own_checkpoints(by_hand=False):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    training = placed(by_hand)
    return replace(training, model=lambda: Checkpointed(*training.model()))


def short_integers():
    """Audio samples, which the last layer reads again."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
            self.register_buffer("offset", torch.ones(WIDTH, dtype=torch.int16))

        def forward(self, samples, _labels):
            return F.mse_loss(self.layers(samples / 8), (samples + self.offset) / 8)

    return Training(Net, _points(torch.int16), zoo.sgd, eval_dataset=_points(torch.int16)[:4])


def llama(batch="plain", window=None):
    """Of the two micro-batches of four in a step, only the second is padded or packed."""
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = MistralConfig(
        vocab_size=zoo.VOCABULARY, num_key_value_heads=2, sliding_window=window, use_cache=False, **sizes
    )
    samples, positions = [], torch.arange(zoo.LENGTH)
    for index, ids in enumerate(zoo.tokens()):
        length = zoo.LENGTH if index % 8 < 4 else 3 + index % 7
        extra = {
            "plain": {},
            "padded": {"attention_mask": (positions < length).long()},  # The padding has labels too.
            "left": {"attention_mask": (positions >= zoo.LENGTH - length).long()},
            "packed": {"position_ids": positions % length},
        }[batch]
        samples.append({"input_ids": ids, "labels": ids, **extra})
    return Training(lambda: MistralForCausalLM(config), samples, zoo.sgd)


class Watched(nn.Linear):
    """Notes down each gradient's memory as its micro-batch adds to it."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.register_post_accumulate_grad_hook(self._note)
        self.register_buffer("outside_buckets", torch.zeros(()))

    def _note(self, weight):
        self.outside_buckets += weight.grad.untyped_storage().nbytes() == weight.nbytes

    _note.__module__ = "autostage.runtime.parallel"  # A user's hook would wait for the end of the step.


def watched_gradients(skips=False):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.spare, self.head = (
                Watched(WIDTH, WIDTH),
                nn.Linear(2, 2),
                Watched(WIDTH, CLASSES),
            )
            self.spare.requires_grad_(skips)

        def forward(self, x):
            return self.head(self.first(x).tanh()).mean(1)

    def optimizer(named):
        return torch.optim.SGD([p for _, p in named], lr=0.05, momentum=0.9, weight_decay=0.1)

    return Training(Net, _points(), optimizer, zoo.classify)
