"""The stand-in computes what the CPU does, and refuses and counts what CUDA would."""

import copy
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import gpus
from tests.stand_in import events

only_stand_in = pytest.mark.skipif(gpus.are_real(), reason="is about the stand-in itself")


def gradients(model, inputs):
    output = model(inputs)
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    return torch.cat([p.grad.to_dense().flatten().cpu() for p in model.parameters()])


@gpus.in_process
def test_layers_with_cuda_kernels_of_their_own_give_the_cpus_gradients():
    sequences, images = torch.randn(3, 5, 16), torch.randn(2, 4, 8, 8)
    for model, inputs in [
        (nn.LSTM(16, 5, 2, bidirectional=True), sequences),
        (nn.GRU(16, 5, 2), sequences),
        (nn.TransformerEncoderLayer(16, 2, 32, dropout=0, norm_first=True), sequences),
        (nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2)), images),
        (nn.Embedding(9, 4, sparse=True), torch.tensor([1, 2, 2])),
    ]:
        actual = gradients(copy.deepcopy(copy.deepcopy(model).cuda()), inputs.cuda())
        expected = gradients(model, inputs)
        assert (actual - expected).norm() < 1e-4 * expected.norm(), model


@gpus.in_process
def test_autocast_and_the_checks_are_cudas():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        half = x @ x
        assert (half.dtype, half.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    assert torch.mm(half, half, out_dtype=torch.float32).dtype == torch.float32
    assert not torch.autograd.grad(x.requires_grad_().sgn().sum(), x)[0].cpu().any()
    x = x.detach()
    assert (x * torch.tensor(2.0))[torch.tensor([0])].is_cuda
    for refused in (
        lambda: x + torch.ones(2),
        lambda: torch.tensor(1.0).add_(x.sum()),
        lambda: torch.ones(2)[x[0].long()],
        lambda: F.embedding(torch.tensor([0]), x),
        lambda: x.long() @ x.long(),
        lambda: x.normal_(generator=torch.Generator()),
        lambda: torch.ones(1, device=f"cuda:{torch.cuda.device_count()}"),
    ):
        with pytest.raises(RuntimeError):
            refused()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")


@gpus.in_process
def test_each_device_has_its_own_random_numbers():
    on_cpu, on_cuda, ones = torch.get_rng_state(), torch.cuda.get_rng_state(), torch.ones(99, device="cuda")
    first, second = F.dropout(ones), F.dropout(ones)
    torch.cuda.set_rng_state(on_cuda)
    assert F.dropout(ones).equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(on_cpu)


@only_stand_in
@gpus.in_process
def test_syncs_are_counted():
    x, pageable = torch.ones(4, device="cuda"), torch.ones(4)
    pinned = pageable.pin_memory()
    for syncs, action in [
        (0, lambda: pinned[1:].to("cuda", non_blocking=True).to("cpu", non_blocking=True)),
        (0, lambda: x.masked_fill(x > 0, 1).sum()),
        (1, lambda: pageable.to("cuda", non_blocking=True)),
        (1, pinned.cuda),
        (1, x.tolist),
        (1, x.sum().item),
        (1, lambda: x[x > 0]),
        (1, torch.cuda.synchronize),
    ]:
        with events.recording() as recorded:
            action()
        assert len(recorded.where(kind="sync")) == syncs, recorded


@only_stand_in
@gpus.in_process
def test_attention_takes_cudas_kernel_and_gives_the_cpus_gradients():
    for kernel, dtype, key_heads, bias in [
        ("flash", torch.bfloat16, 2, []),
        ("efficient", torch.bfloat16, 4, [torch.randn(5, 5)]),
        ("efficient", torch.float32, 4, []),
        ("math", torch.float32, 2, []),
    ]:
        inputs, grads = [torch.randn(2, heads, 5, 8) for heads in (4, key_heads, key_heads)] + bias, []
        for device in ("cpu", "cuda"):
            leaves = [each.to(device, dtype).detach().requires_grad_() for each in inputs]
            with events.recording() as recorded:
                F.scaled_dot_product_attention(
                    *leaves, is_causal=not bias, enable_gqa=True
                ).sin().sum().backward()
            grads.append(torch.cat([leaf.grad.flatten().cpu() for leaf in leaves]))
        assert [event.name for event in recorded] == [kernel]
        assert (grads[1] - grads[0]).norm() < 9 * torch.finfo(dtype).eps * grads[0].norm()


@gpus.in_process
def test_attention_over_some_keys_takes_its_gradients_from_the_log_sum_of_all():
    aten = torch.ops.aten
    for dtype in (torch.bfloat16, torch.float32):
        query, key, value, grad = (torch.randn(1, 2, 6, 8, device="cuda", dtype=dtype) for _ in range(4))
        first = key[:, :, :3], value[:, :, :3]
        if dtype == torch.bfloat16:
            *whole, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(query, key, value)
            grads = aten._scaled_dot_product_flash_attention_backward(
                grad, query, *first, *whole, None, None, 6, 3, 0.0, False, seed, offset
            )
        else:
            whole = aten._scaled_dot_product_efficient_attention(query, key, value, None, True)
            assert whole[1].shape == (1, 2, 32)
            grads = aten._scaled_dot_product_efficient_attention_backward(
                grad, query, *first, None, *whole, 0.0, [True, True, True, False]
            )
        leaves = [each.cpu().float().requires_grad_() for each in (query, key, value)]
        F.scaled_dot_product_attention(*leaves).backward(grad.cpu().float())
        for actual, leaf in zip(grads[1:3], leaves[1:], strict=True):
            expected = leaf.grad[:, :, :3]
            assert (actual.cpu() - expected).norm() < 9 * torch.finfo(dtype).eps * expected.norm()


@gpus.in_process
def test_attention_drops_the_same_weights_in_both_passes():
    query, key, value = (torch.randn(1, 2, 16, 8, device="cuda", requires_grad=True) for _ in range(3))
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)
    output.sum().backward()
    assert not output.allclose(F.scaled_dot_product_attention(query, key, value), atol=0.1)
    torch.testing.assert_close(
        (value.grad * value).sum(), output.sum(), rtol=1e-3, atol=1e-3
    )  # It is linear.


@only_stand_in
@gpus.in_process
def test_visible_devices_and_a_thread_that_sets_none():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()
    with pytest.raises(RuntimeError, match="No CUDA GPUs"):
        torch.ones(1, device="cuda")
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,3"
    assert torch.cuda.device_count() == 2
    with events.recording() as recorded:
        torch.cuda.set_device(1)
        thread = threading.Thread(target=torch.cuda.synchronize, name="careless")
        thread.start()
        thread.join()
    assert [(e.device, e.thread) for e in recorded.where(kind="context")] == [
        (1, "MainThread"),
        (0, "careless"),
    ]
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(1, device="cuda:0") + torch.ones(1, device="cuda")
