"""What a model's own make-up rules out, whatever its batch."""

from torch import nn

from autostage.api.graph import Graph
from autostage.runtime.capture.program import Program
from autostage.runtime.torch_private import has_gradient_hooks


def add_limits(graph: Graph, model: nn.Module, program: Program | None) -> None:
    if hooked := [name for name, parameter in model.named_parameters() if has_gradient_hooks(parameter)]:
        graph.whole_weights_reason = f"{hooked[0]} has a gradient hook"
    if resting := [name for name, module in model.named_modules() if not module.training]:
        graph.notes.append(f"{resting[0]} is in eval mode, as Training.model left it, and stays so.")
