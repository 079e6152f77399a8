"""A group that mixes sharded and plain parameters, against the same optimizer on whole tensors."""

import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from autostage.runtime.optim import local_update
from autostage.runtime.optim.factory import build_optimizer, prefer_fused

# The second of two ranks holds an uneven part of `odd`, and nothing of `row`.
SHAPES = {"odd": (5, 3), "row": (1, 4), "tied": (4, 2), "scalar": (), "unused": (2,)}
SHARDED = ("odd", "row", "unused")
NAMES = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD"]
OPTIMIZERS = {
    # CUDA's default is foreach.
    **{name: partial(getattr(optim, name), lr=0.1, weight_decay=0.1, foreach=True) for name in NAMES},
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "fused": partial(optim.AdamW, lr=0.1, amsgrad=True),
}


@pytest.fixture
def place():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    yield lambda name, whole: (
        distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None) if name in SHARDED else whole
    ).clone()
    dist.destroy_process_group()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_mixed_group_steps_as_the_whole_tensors_do(kind, place, monkeypatch):
    monkeypatch.setattr(local_update, "BATCH_BYTES", 40)
    whole = {name: nn.Parameter(torch.randn(shape)) for name, shape in SHAPES.items()}
    own = {name: nn.Parameter(place(name, value.detach())) for name, value in whole.items()}
    seen = []

    def factory(named):
        optimizer = OPTIMIZERS[kind](named)
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda o, *_: seen.append([id(p) for g in o.param_groups for p in g["params"]]))
        return optimizer

    expected = OPTIMIZERS[kind](whole.values())
    actual = build_optimizer(SimpleNamespace(optimizer=factory, scheduler=None), own, own).optimizer
    prefer_fused(actual)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (expected, actual)]
    for _ in range(3):
        for name in SHAPES.keys() - {"unused"}:
            whole[name].grad = torch.randn(SHAPES[name])
            own[name].grad = place(name, whole[name].grad)
        for each in (expected, actual, *schedulers):
            each.step()

    assert bool(actual.param_groups[0].get("fused")) == (kind == "fused")
    assert seen == [[id(p) for p in own.values()]] * 6
    for name, parameter in own.items():
        torch.testing.assert_close(local(parameter), local(place(name, whole[name].detach())))
        assert actual.state[parameter].keys() == expected.state[whole[name]].keys()
        for key, value in expected.state[whole[name]].items():
            wanted, held = place(name, value) if value.ndim else value, actual.state[parameter][key]
            assert (type(held), held.shape) == (type(wanted), wanted.shape)
            torch.testing.assert_close(local(held), local(wanted))
    with torch.no_grad():
        gradient = weakref.ref(own["odd"].grad.to_local())
    own["odd"].grad = None
    assert gradient() is None
