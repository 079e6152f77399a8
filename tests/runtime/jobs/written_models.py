"""Models that use what DDP, FSDP or a trace would change or refuse, each as a user would write it."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autostage.runtime import Training
from tests.runtime.jobs.regressions import WIDTH, layer


class Nested(torch.autograd.Function):
    """A checkpoint of the user's own."""

    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach()
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.requires_grad_()
            ctx.module(x).backward(gradient)
        return None, x.grad


class Written(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.habits, self.blocks = habits, nn.ModuleList(layer() for _ in range(3))
        if "routed" in habits:
            self.routes = nn.ModuleDict({str(task): nn.Linear(WIDTH, WIDTH) for task in range(3)})
            self.gains = nn.ParameterDict({str(task): nn.Parameter(torch.tensor(1.2)) for task in range(3)})
        if "routed blocks" in habits:
            self.routes = nn.ModuleList(layer() for _ in range(3))
        if "sparse" in habits:
            self.tables = nn.ModuleDict({str(task): nn.Embedding(3, WIDTH, sparse=True) for task in range(3)})
        if "dtypes" in habits:
            self.blocks[1].double()
            self.wide = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
            self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.cfloat))
        if "hooks" in habits:
            self.blocks[0][0].weight.register_hook(lambda gradient: gradient.clamp(-0.003, 0.003))
        if "late hooks" in habits:
            self.blocks[2][0].weight.register_post_accumulate_grad_hook(normalise)
        if "counter" in habits:
            self.blocks[1].append(Counting())
        if "norm" in habits:
            self.blocks[1].append(nn.BatchNorm1d(WIDTH))

    def forward(self, inputs, targets, tasks):
        habits, penalty = self.habits, 0.0
        if "penalty" in habits:
            inputs = inputs.clone().requires_grad_()
        if "checkpoint of the data" in habits:
            x = checkpoint(self.blocks[0], inputs, use_reentrant=True)
        else:
            x = self.blocks[0](inputs)
        if "vmap" in habits:
            x = torch.vmap(lambda row: row * row.softmax(0))(x)
        if "branch" in habits and x.isnan().any():
            raise ValueError
        if "dtypes" in habits:
            x = (self.blocks[1](x.double()) * self.wide).float()
            x = (x * self.turn).abs()
        elif "reentrant" in habits:
            x = checkpoint(
                self.blocks[1], checkpoint(self.blocks[1], x, use_reentrant=True), use_reentrant=True
            )
        elif "nested" in habits:
            x = Nested.apply(self.blocks[1], Nested.apply(self.blocks[1], x))
        else:
            x = self.blocks[1](x)
        if "routed" in habits or "routed blocks" in habits:
            x = self.routed(x, tasks)
        elif "sparse" in habits:
            x = x + self.tables["0"](tasks)
        x = self.blocks[2](x)
        if "penalty" in habits:
            (slope,) = torch.autograd.grad(x.sum(), inputs, create_graph=True)
            penalty = slope.square().mean()
        return F.mse_loss(x, targets) + penalty

    def routed(self, x, tasks):
        result = torch.zeros_like(x)
        for task in tasks.unique().tolist():
            rows, key = tasks == task, str(task)
            if "routed blocks" in self.habits:
                result[rows] = self.routes[task](x[rows])
                continue
            result[rows] = self.routes[key](x[rows]) * self.gains[key]
            if "sparse" in self.habits:
                result[rows] += self.tables[key](tasks[rows])
        return result


class Counting(nn.Module):
    """Its result depends on a buffer that it writes, and on one that it replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        self.written += 1
        self.replaced = self.replaced + 1
        return (x * (self.written + self.replaced)).tanh()


def normalise(weight):
    weight.grad /= 10 * weight.grad.norm()


class LazySGD(torch.optim.SGD):
    """Like SparseAdam, it insists on a rank that sparse gradients stay so."""

    def step(self):
        for group in self.param_groups:
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                if name.startswith("tables") and weight.grad is not None:
                    assert weight.grad.is_sparse or not torch.distributed.is_initialized()
                    weight.grad = weight.grad.to_dense()
        super().step()


def written(habits, evaluates=False, gathers_blocks=False, insists=False):
    """The halves of a batch have different tasks, and each step leaves one task out."""
    if gathers_blocks:
        from autostage.runtime.capture.analysis import sharding_units

        sharding_units._SMALL_BYTES = 0
    generator = torch.Generator().manual_seed(5)
    data = [(*torch.randn(2, WIDTH, generator=generator), torch.tensor(i // 4 % 3)) for i in range(40)]

    def optimizer(named):
        # With weight decay and momentum, a gradient of zeros moves a weight, and none does not.
        decay = 0.1 if insists or "sparse" not in habits else 0.0
        return (LazySGD if insists else torch.optim.SGD)(named, lr=0.1, momentum=0.9, weight_decay=decay)

    return Training(lambda: Written(habits), data, optimizer, eval_dataset=data[:8] if evaluates else None)


class LooksUp(nn.Module):
    """It has no graph, and no module of it says that a gradient is sparse."""

    def __init__(self):
        super().__init__()
        self.tables, self.layer = nn.Parameter(torch.randn(3, WIDTH)), layer()

    def forward(self, inputs, targets, tasks):
        if tasks.max() > 0:
            inputs = inputs + F.embedding(tasks, self.tables, padding_idx=0, sparse=True) * tasks[:, None]
        return F.mse_loss(self.layer(inputs), targets)


def looks_up():
    return replace(written([], insists=True), model=LooksUp)


def remembering():
    """Its optimizer's hook reaches the model through the factory. Its weights are drawn anew."""
    built = []

    def model():
        built.append(nn.Sequential(nn.Linear(WIDTH, 1024), nn.Tanh(), nn.Linear(1024, WIDTH)))
        return built[-1]

    def optimizer(named):
        def shrink(*_):
            built[-1][0].weight.data.mul_(0.9)

        sgd = torch.optim.SGD(named, lr=0.1)
        sgd.register_step_post_hook(shrink)
        return sgd

    data = [sample[:2] for sample in written([]).dataset]
    return Training(model, data, optimizer, loss=lambda net, batch: F.mse_loss(net(batch[0]), batch[1]))


def measured_at_start(folder):
    """Sixteen layers of 1 MiB. Each rank writes down its GPU's peak, once it has its weights."""

    def optimizer(named):
        if torch.distributed.is_initialized():
            Path(folder, f"peak-{torch.distributed.get_rank()}").write_text(
                str(torch.cuda.max_memory_allocated())
            )
        return torch.optim.SGD(named, lr=0.1)

    def model():
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))

    data = torch.randn(8, 512)
    return Training(model, data, optimizer, lambda net, x: net(x).square().mean(), eval_dataset=data)
