"""The quick trace gives the program that plain `torch.export` gives, whatever a layer's Python does."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from autostage.api.resources.job import JobSpec
from autostage.runtime import Training
from autostage.runtime.capture.export import exporter, unused_work
from autostage.runtime.capture.program import value
from autostage.runtime.capture.sizes import expression
from autostage.runtime.tracer.trace import training_layout
from benchmarks.architectures import jobs

HABITS = (
    *("reads its index", "changes dtype", "writes to views", "freezes", "selects by value"),
    *("has its own autograd", "changes strides", "promotes", "branches on the batch"),
    *("attends", "knows a constant", "asserts a count"),
)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Layer(nn.Module):
    def __init__(self, habit, index):
        super().__init__()
        self.habit, self.index, self.linear = habit, index, nn.Linear(4, 4)

    def forward(self, x, seen):
        y, is_odd = self.linear(x), bool(self.index % 2)
        match self.habit:
            case "reads its index":
                y = F.pad(y[:, : 2 + is_odd] / (self.index + 1), (0, 0, 0, 2 - is_odd))
            case "changes dtype":
                with torch.autocast("cpu", enabled=is_odd):
                    y = self.linear(y.float())
            case "writes to views":
                other = self.linear(x)
                y[:, :2] += other[:, 1:3]
                y.transpose(1, 2)[:, 0].mul_(2)
                seen.append((y._version, other._version, torch._C._is_alias_of(y, other)))
                seen.append((y[0]._base is y, torch._C._is_alias_of(y, y[0]), y.is_leaf, y._is_view()))
            case "freezes":
                with torch.set_grad_enabled(is_odd):
                    y = self.linear(y)
            case "selects by value":
                y = y + y[x[:, 0, 0] > 0].sum() + y[x[:, 1, 0] > 0].tanh().sum()
            case "has its own autograd":
                y = Reversed.apply(y * 1)
            case "attends":
                with sdpa_kernel(SDPBackend.MATH if self.index == 2 else SDPBackend.FLASH_ATTENTION):
                    heads = y.view(-1, 4, 2, 2).transpose(1, 2)
                    y = F.scaled_dot_product_attention(heads, heads, heads)
                seen.append(str(y.stride()))
                y = y.transpose(1, 2).flatten(2)
            case "asserts a count":
                chosen = x[0, :, 0] > 0
                torch._check(y[0][chosen].shape[0] == 2 + is_odd)
                seen.append((str(chosen.nonzero().shape), str(torch.argwhere(chosen).shape)))
            case "knows a constant":
                seen.append(torch.tensor(float(self.index)).square().item())
            case "changes strides":
                y = (y.transpose(1, 2) if is_odd else y).exp().contiguous().reshape(-1, 4, 4)
            case "promotes":
                seen.append(((x > 0) * (1, 1.0, True, 1)[self.index]).dtype)
            case "branches on the batch" if self.index == 3 and x.shape[0] * 4 > 20:
                y = y / x.numel()
        seen.append((y.requires_grad, y.dtype, str(y.shape), str(y.stride())))
        return x + y


class Layers(nn.Module):
    def __init__(self, habit, depth=4):
        super().__init__()
        self.layers, self.seen = nn.ModuleList(Layer(habit, index) for index in range(depth)), []

    def forward(self, x):
        seen = []
        for layer in self.layers:
            x = layer(x, seen)
        self.seen = repr(seen)  # What the model's own code can see of the fake tensors.
        return x.square().mean()


def by_hand(habit, depth=4):
    samples = list(torch.randn(16, 4, 4))
    return Training(lambda: Layers(habit, depth), samples, torch.optim.SGD, loss=lambda model, x: model(x))


def traced(training, precision="bf16", device_type="gpu"):
    spec = JobSpec.model_validate({"entrypoint": "a:b", "training": {"steps": 1, "globalBatchSize": 8}})
    model, layout = training.model(), training_layout(training, spec)
    return exporter.LossExporter(training, model, layout, precision, device_type).trace(), model


def written_out(program, model):
    """All that the program says of each op, with the formula in place of each node that is a size."""

    def operand(node):
        return program.index.get(
            node, program.state.get(node, program.sizes.expressions.get(node, node.name))
        )

    def form(leaf):
        if not isinstance(leaf, torch.Tensor):
            return expression(leaf)
        sizes = (*leaf.shape, *leaf.stride(), leaf.storage_offset())
        return leaf.dtype, leaf.device, leaf.requires_grad, *map(expression, sizes)

    ops = [
        (
            getattr(op.target, "__name__", op.target),
            str(fx.node.map_arg((op.args, op.kwargs), operand)),
            list(map(form, tree_leaves(value(op)))),
            list(op.meta.get("nn_module_stack", {}).values()),
            [op.meta.get(key) for key in ("stack_trace", "site", "regions", "settings")],
        )
        for op in program.ops
    ]
    branch = program.sizes.batch_symbol and program.sizes.branch_on(program.sizes.batch_symbol)
    return [*ops, program.fingerprint, program.inspected, branch, getattr(model, "seen", None)]


def assert_same_as_plain_export(monkeypatch, training, *job):
    monkeypatch.setattr(unused_work, "_LARGE_GRAPH_NODES", 0)
    quick = written_out(*traced(training, *job))
    monkeypatch.setattr(exporter, "reusing_repeated_ops", nullcontext)
    monkeypatch.setattr(exporter, "without_unused_work", nullcontext)
    assert quick == written_out(*traced(training, *job))


@pytest.mark.parametrize("habit", HABITS)
def test_layers_that_differ_or_look_closely(habit, monkeypatch):
    assert_same_as_plain_export(monkeypatch, by_hand(habit), "fp32", "cpu")


@pytest.mark.parametrize(
    "name",
    [
        "causal/llama",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                *("causal/qwen3_moe", "causal/mixtral", "causal/gpt2", "causal/gemma2", "causal/deepseek_v3"),
                *("seq2seq/t5", "masked/bert", "image/resnet", "image/vit"),
            )
        ),
    ],
)
def test_published_architectures(name, monkeypatch):
    assert_same_as_plain_export(monkeypatch, jobs.job(name, keeps_widths=False, lr=0.1))


def test_a_large_graph_gets_its_code_when_it_is_called():
    def chain(x):
        for _ in range(600):
            x = x + 1
        return x

    with unused_work.without_unused_work():
        module = fx.symbolic_trace(chain)
        assert module(torch.zeros(())) == 600


def test_a_deeper_model_runs_no_more_fake_kernels(monkeypatch):
    dispatch, calls = FakeTensorMode.dispatch, []

    def counted(mode, op, *arguments, **options):
        calls.append(op)
        return dispatch(mode, op, *arguments, **options)

    def additions(depth):
        calls.clear()
        traced(by_hand("plain", depth))
        return calls.count(torch.ops.aten.add.Tensor)

    monkeypatch.setattr(FakeTensorMode, "dispatch", counted)
    assert 0 < additions(12) <= additions(3)
