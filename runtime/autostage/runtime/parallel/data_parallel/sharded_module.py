"""Puts the user's module under FSDP2."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from autostage.api.documents.sharding import shard_dimension
from autostage.runtime.capture.analysis.sharding_units import FsdpUnit
from autostage.runtime.cuda.nccl import copy_from_first
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.distributed.local_state import LocalState, local_values
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.parallel.data_parallel.sharded_branches import ShardedBranches
from autostage.runtime.torch_private import allow_repeated_recomputation, without_views
from autostage.runtime.tracer.describe import NO_GRAPH_FINGERPRINT
from autostage.runtime.weights.initial_state import InitialState

_BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


def shard_module(
    root: nn.Module,
    model: nn.Module,
    units: Sequence[FsdpUnit],
    initial: InitialState,
    parallel: ParallelContext,
) -> ShardedBranches | None:
    """Shards the model unit by unit, so that only one unit at a time is whole on the device.

    `root` is the module that holds the model and computes its loss.
    """
    weights = dict(model.named_parameters())
    # FSDP makes new parameters, and an optimizer factory may read what the user set on the old.
    marks = {name: dict(vars(weight)) for name, weight in weights.items()}
    listed = {name for unit in units for name in unit.weights}
    replicated = {weight for name, weight in weights.items() if name not in listed}
    modules = [model.get_submodule(unit.path) if unit.path else root for unit in units]
    del weights
    mesh = _mesh_of(parallel)
    for unit, module in zip(units, modules, strict=True):
        # FSDP hooks a unit's outputs, and a view loses its hooks when it is written to.
        module.register_forward_hook(lambda _module, _inputs, outputs: without_views(outputs))
        initial.allocate(state_tensors(module).values())
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=not unit.stays_gathered,
            mp_policy=_BF16 if unit.in_bf16 else MixedPrecisionPolicy(),
            shard_placement_fn=lambda weight: Shard(shard_dimension(weight.shape, parallel.plan.shard_ranks)),
            ignored_params=replicated,
        )
        allow_repeated_recomputation(module)
    for name, weight in model.named_parameters():
        vars(weight).update(marks[name])
    return ShardedBranches(modules, parallel) if parallel.plan.fingerprint == NO_GRAPH_FINGERPRINT else None


def equalise_copies(local: LocalState) -> None:
    """Makes the copies of each shard start equal, even if the factory drew from an unseeded generator."""
    copies = local.parallel.copy_group(local.parallel.plan.shard_ranks)
    for weight in local.parameters.values() if copies.size() > 1 else ():
        if isinstance(weight, DTensor):
            copy_from_first(local_values(weight), copies)


def _mesh_of(parallel: ParallelContext) -> DeviceMesh:
    """Returns the replicas, in one row for each copy of the weights if there are several."""
    shards = parallel.plan.shard_ranks
    if shards == parallel.dims.replicas:
        return parallel.mesh["replica"]
    groups = [parallel.copy_group(shards), parallel.shard_group]
    ranks = torch.tensor(parallel.dims.gradient_groups(shards), device="cpu")
    return DeviceMesh.from_group(groups, parallel.device.type, ranks, mesh_dim_names=("copy", "shard"))
