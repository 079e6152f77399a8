"""Which modules FSDP gathers as one, and in which dtype, where a stage runs the user's module."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import nn

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.sparse_gradients import sparse_weights
from autostage.runtime.capture.program import Program, module_paths
from autostage.runtime.model.blocks import find_blocks

_SMALL_BYTES = 2**29


@dataclass
class FsdpUnit:
    """A module whose weights FSDP gathers and reduces together."""

    path: str
    """The module's name in the model. Empty for the root."""
    weights: list[str]
    in_bf16: bool
    stays_gathered: bool
    """Whether it stays unsharded between forward and backward, as weights outside the blocks do."""


def replaceable_by_bf16(dataflow: Dataflow) -> set[str]:
    """Returns the weights whose bf16 copy the module's own code could read with the same result."""
    program = dataflow.program
    return {name for node, name in program.state.items() if node in dataflow.only_in_bf16} - program.inspected


def gathers_blocks_without_graph(model: nn.Module) -> bool:
    """Whether a model without a graph gets one FSDP unit for each block.

    Nothing guarantees that every replica calls every block, so only a large model is worth that risk.
    """
    return sum(parameter.nbytes for parameter in model.parameters()) > _SMALL_BYTES


def sharding_units(model: nn.Module, dataflow: Dataflow | None) -> list[FsdpUnit]:
    """Returns the FSDP units, inner ones first and the root last.

    A weight in none stays whole on every replica.

    A unit has one dtype. So that autocast's results stay as they are, a bf16 unit leaves out what is read in
    fp32: a vector, such as a norm's, is replicated, and a matrix's module is a unit of its own.
    """
    blocks = find_blocks(model)
    exposed = _exposed_modules(dataflow.program) if dataflow else set()
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    if dataflow is not None:
        paths = [path for path in blocks if path not in exposed]
    else:
        paths = list(blocks) if gathers_blocks_without_graph(model) else []
    sparse = sparse_weights(model, dataflow.program if dataflow else None)
    left = {n: w for n, w in model.named_parameters() if w.ndim and not w.is_complex() and n not in sparse}
    rounded = replaceable_by_bf16(dataflow) if dataflow else set()
    units = []
    for path in [*paths, ""]:
        own = {name: left.pop(name) for name in _within(path, left)}
        wide = [name for name, weight in own.items() if weight.ndim > 1 and name not in rounded]
        owners = dict.fromkeys(name.rpartition(".")[0] for name in wide)
        in_bf16 = (
            not rounded.isdisjoint(own)
            and exposed.isdisjoint(owners)
            and _can_be_own_units(model, owners, path, paths, uses)
        )
        for owner in sorted(owners, reverse=True) if in_bf16 else ():
            inner = _within(owner, own)
            units.append(FsdpUnit(owner, _of_one_dtype(inner, own), in_bf16=False, stays_gathered=not path))
            own = {name: weight for name, weight in own.items() if name not in inner}
        weights = [name for name in own if name in rounded or not in_bf16]
        units.append(FsdpUnit(path, _of_one_dtype(weights, own), in_bf16, stays_gathered=not path))
    return units


def _of_one_dtype(names: list[str], weights: Mapping[str, nn.Parameter]) -> list[str]:
    """Keeps the frozen weights, and the trainable ones of the dtype that has most bytes.

    FSDP reduces a unit's gradients as one tensor, which has one dtype.
    """
    trained_bytes: Counter[torch.dtype] = Counter()
    for weight in map(weights.__getitem__, names):
        trained_bytes[weight.dtype] += weight.nbytes * weight.requires_grad
    main = max(trained_bytes, key=trained_bytes.__getitem__, default=None)
    return [name for name in names if not weights[name].requires_grad or weights[name].dtype == main]


def _within(path: str, names: Collection[str]) -> list[str]:
    return [name for name in names if not path or name.startswith(f"{path}.")]


def _can_be_own_units(
    model: nn.Module, owners: Collection[str], parent: str, blocks: Collection[str], uses: Counter[int]
) -> bool:
    """`uses` counts the names that each weight has in the model, by its id."""
    return (
        parent not in owners
        and not any(_within(owner, blocks) for owner in owners)
        and all(
            uses[id(weight)] == 1 for owner in owners for weight in model.get_submodule(owner).parameters()
        )
    )


def _exposed_modules(program: Program) -> set[str]:
    """Returns the modules with a weight that is read outside their forward, when FSDP has not gathered it."""
    exposed = set()
    for op in program.ops:
        for name in (program.state[node] for node in op.all_input_nodes if node in program.state):
            owners = accumulate(name.split(".")[:-1], "{}.{}".format)
            exposed.update(set(owners).difference(module_paths(op)))
    return exposed
