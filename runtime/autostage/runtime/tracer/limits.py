"""Records in a `Graph` the limits on its plans that come from the model's hooks and modes."""

from torch import nn

from autostage.api.documents.graph import Graph
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.capture.analysis.sharding_units import gathers_blocks_without_graph
from autostage.runtime.capture.export.autograd_uses import DIFFERENTIATES
from autostage.runtime.distributed.weight_hooks import accumulates_in_groups
from autostage.runtime.torch_private import gradient_hooks, has_gradient_hooks


def add_limits(graph: Graph, model: nn.Module) -> None:
    """Forbids sharded weights where hooks or the loss need them whole, and notes modules in eval mode."""
    if hooked := [name for name, parameter in model.named_parameters() if has_gradient_hooks(parameter)]:
        graph.whole_weights_reason = f"{hooked[0]} has a gradient hook"
    # FSDP would free a block's weights after the inner backward pass, and the outer one needs them again.
    if (graph.whole_reason or "").startswith(DIFFERENTIATES) and gathers_blocks_without_graph(model):
        graph.whole_weights_reason = graph.whole_reason
    if in_eval_mode := [name for name, module in model.named_modules() if not module.training]:
        graph.notes.append(
            f"{in_eval_mode[0] or 'The model'} is in eval mode, as Training.model left it, and stays so."
        )


def add_group_limits(graph: Graph, model: nn.Module, settings: TrainingSettings) -> str | None:
    """Limits a job whose weights' hooks run in each backward pass of `training.microBatchSize` samples.

    Returns why the job may have only one replica, if so.
    """
    weights = model.named_parameters() if accumulates_in_groups(settings) else ()
    hooked = {name: gradient_hooks(weight) for name, weight in weights if has_gradient_hooks(weight)}
    if hooked:
        graph.whole_reason = (
            graph.whole_reason or f"the hook on {next(iter(hooked))} sees each group's gradient"
        )
    summing = (name for name, (_, after) in hooked.items() if after)
    return next((f"the hook on {name} sees the gradient of all groups so far" for name in summing), None)
