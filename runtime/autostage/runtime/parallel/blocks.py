"""The repeated layers of a whole model, which FSDP and recomputation treat one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.program import Program, module_paths
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.recompute import recomputed


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost members of lists and sequences that have weights all of their own."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def find(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            if not listed or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
                yield from find(f"{path}{name}.", child)
            elif (own := list(child.parameters())) and all(uses[id(p)] == 1 for p in own):
                yield path + name, child

    return dict(find("", model))


def self_contained(paths: Iterable[str], program: Program) -> list[str]:
    """The modules whose weights are read only inside their own forward, which is when FSDP has them whole."""
    exposed = set()
    for op in program.ops:
        for name in (program.state[node] for node in op.all_input_nodes if node in program.state):
            owners = accumulate(name.split(".")[:-1], "{}.{}".format)
            exposed.update(set(owners).difference(module_paths(op)))
    return [path for path in paths if path not in exposed]


def require_same_order(blocks: list[nn.Module], root: nn.Module, groups: Groups) -> None:
    """Replicas that entered different blocks would gather parts of different weights, with no error."""

    def agree(index: int, *_: Any) -> None:
        extremes = torch.tensor([index, -index])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, groups.host)
        if extremes.sum():
            raise UserError(
                "the replicas run different layers of the model, which sharding cannot follow; "
                "pin parallelism.sharded to false",
                "CannotShard",
            )

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(agree, index), prepend=True)
    root.register_forward_hook(partial(agree, len(blocks)))


def recompute_blocks(model: Any) -> None:
    # A Hugging Face model must also switch its key-value cache off, which only it knows how to do.
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    for block in find_blocks(model).values():
        block.forward = partial(_recomputed_forward, block, block.forward)


def _recomputed_forward(block: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return recomputed(forward, list(block.buffers()), *args, **kwargs)
