"""Each fused op gives the values and the gradients of the plain ops that it stands for."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from autostage.runtime.capture.kernels.gating import gated_activation
from autostage.runtime.capture.kernels.head_loss import VocabularyShard, head_loss
from autostage.runtime.capture.kernels.rms_norm import scaled_rms_norm
from autostage.runtime.capture.kernels.rotary import rotary_embedding
from tests import gpus

CAP = (("div", 3.0), ("tanh", None), ("mul", 3.0))


def operands(tokens=23):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(tokens, 16), torch.randn(50, 16), torch.randn(50)
    labels = torch.randint(50, (tokens,)).masked_fill(torch.arange(tokens) % 4 == 1, -100)
    return [each.requires_grad_() for each in (hidden, weight, bias)], labels


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_summed", [True, False])
@pytest.mark.parametrize(
    ("steps", "smoothing"), [((), 0.0), (CAP, 0.2)], ids=["plain", "capped and smoothed"]
)
def test_the_loss_in_chunks_is_the_plain_one(dtype, is_summed, steps, smoothing):
    learned, labels = operands()
    scales = torch.full((23,), 0.37) if is_summed else torch.randn(23)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        logits = F.linear(*learned)
        logits = torch.tanh(logits / 3) * 3 if steps else logits
        plain = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
        columns = head_loss(
            *learned, labels[:, None], dtype, 5, False, steps, -100, smoothing, is_summed, True
        )
    torch.testing.assert_close(columns[:, 0], plain)
    assert columns[:, 1].long().equal(logits.argmax(-1))
    actual, expected = (torch.autograd.grad(each @ scales, learned) for each in (columns[:, 0], plain))
    assert max(map(error, actual, expected)) < (1e-6 if dtype == torch.float32 else 8e-3)


@pytest.mark.parametrize(
    ("is_summed", "is_frozen", "has_gradient", "products"),
    [(True, False, True, 3), (False, False, True, 4), (False, True, True, 2), (True, False, False, 1)],
)
def test_only_a_trained_head_with_a_scale_for_each_token_is_computed_twice(
    is_summed, is_frozen, has_gradient, products
):
    (hidden, weight, _), labels = operands()
    weight.requires_grad_(not is_frozen)
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(has_gradient):
        loss = head_loss(
            hidden, weight, None, labels, torch.float32, 23, ignore_index=-100, is_summed=is_summed
        )
        if has_gradient:
            loss.sum().backward()
    assert counter.get_total_flops() == products * 2 * 23 * weight.numel()


@pytest.mark.parametrize("label", [-1, 50])
def test_a_label_that_is_no_class_fails(label):
    learned, labels = operands()
    with pytest.raises(RuntimeError, match="out of bounds"):
        head_loss(*learned, labels.fill_(label), torch.float32, 5, ignore_index=-100)


def test_no_tokens_give_gradients_of_zero():
    learned, labels = operands(0)
    loss = head_loss(*learned, labels, torch.float32, 5, is_summed=True).sum()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, learned))


def test_a_rotation_whose_halves_have_different_angles():
    x, cos, sin = (
        torch.randn(2, 3, 5, 8, dtype=torch.float64, requires_grad=True),
        *torch.randn(2, 5, 8).double(),
    )
    plain = x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin
    turned, seed = rotary_embedding(x, cos, sin, torch.float64), torch.randn_like(x)
    torch.testing.assert_close(turned, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, x, seed) for each in (turned, plain)))


@pytest.mark.slow
def test_the_small_ops_compile_without_a_break():
    def layer(x, weight, cos, sin):
        normed = scaled_rms_norm(x, weight, 1e-6, 1.0, torch.float32)
        return gated_activation(rotary_embedding(normed, cos, sin, torch.float32), x, None)

    learned = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), (8,))]
    compiled, angles = torch.compile(layer, backend="aot_eager", fullgraph=True), torch.randn(2, 5, 8)
    with torch.autocast("cpu"):
        results = [function(*learned, *angles) for function in (compiled, layer)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), learned) for result in results))


@pytest.mark.parametrize("is_summed", [True, False])
def test_two_halves_of_the_vocabulary_give_the_whole_loss(is_summed):
    (hidden, weight, bias), labels = operands()
    scales, meeting, sent = torch.ones(23) if is_summed else torch.randn(23), Barrier(2, timeout=60), {}
    options = (labels, torch.float32, 5, False, CAP, -100, 0.2, is_summed, True)

    def half(index):
        def gather(own):
            sent[index] = own
            meeting.wait()
            both = torch.stack([sent[0], sent[1]])
            meeting.wait()
            return both

        own = weight.chunk(2)[index], bias.chunk(2)[index]
        columns = head_loss(hidden, *own, *options, VocabularyShard(index, 2, gather))
        return columns, torch.autograd.grad(columns[:, 0] @ scales, (hidden, weight, bias))

    with ThreadPoolExecutor(2) as pool:
        columns, gradients = zip(*pool.map(half, range(2)), strict=True)
    logits = torch.tanh(F.linear(hidden, weight, bias) / 3) * 3
    plain = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)
    for each in columns:
        torch.testing.assert_close(each, torch.stack([plain, logits.argmax(-1).float()], 1))
    expected = torch.autograd.grad(plain @ scales, (hidden, weight, bias))
    torch.testing.assert_close(tuple(map(torch.add, *gradients)), expected)


@pytest.mark.gpu
@gpus.in_process
def test_a_gpu_adds_up_the_chunks_of_a_bf16_head_as_autocast_does():
    learned, labels = operands(230)
    learned, labels = [each.detach().cuda().requires_grad_() for each in learned], labels.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        plain = F.cross_entropy(F.linear(*learned).float(), labels, reduction="sum") / 7
        fused = head_loss(*learned, labels, torch.bfloat16, 16, ignore_index=-100, is_summed=True).sum() / 7
    assert error(fused, plain) < 1e-3
    assert max(map(error, *(torch.autograd.grad(each, learned) for each in (fused, plain)))) < 8e-3
