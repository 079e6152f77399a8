"""The repeated layers of a whole model, which FSDP and recomputation treat one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

from torch import nn

from autostage.runtime.capture.program import Program, module_paths
from autostage.runtime.model.recompute import recomputed
from autostage.runtime.torch_private import own_buffers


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


def recompute_blocks(model: Any) -> None:
    # A Hugging Face model must also switch its key-value cache off, which only it knows how to do.
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in model.modules():
            if "_gradient_checkpointing_func" in vars(module) and any(True for _ in module.buffers()):
                vars(module)["_gradient_checkpointing_func"] = partial(_recomputed_forward, module)
        return
    for block in find_blocks(model).values():
        block.forward = partial(_recomputed_forward, block, block.forward)


def _recomputed_forward(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pass may also replace a buffer. Its second run starts from the same ones, and replaces none."""
    tables = [table for table in map(own_buffers, block.modules()) if table]
    found, has_run = [dict(table) for table in tables], False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        with ExitStack() as stack:
            for table, buffers in zip(tables, found, strict=True) if has_run else ():
                stack.callback(table.update, dict(table))
                table.update(buffers)
            has_run = True
            return forward(*args, **kwargs)

    return recomputed(run, list(block.buffers()), *args, **kwargs)
