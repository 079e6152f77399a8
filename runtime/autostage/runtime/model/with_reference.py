"""A model together with the frozen copy that its loss compares it with, as in DPO."""

from typing import Any, Self

from torch import nn


class WithReference(nn.Module):
    """Makes `reference` a part of the job's model, so that it is planned and split like any weights.

    `Training.weights` fills both children. The run's output is that of `model` alone.
    """

    def __init__(self, model: nn.Module, reference: nn.Module) -> None:
        super().__init__()
        trained = {id(weight) for weight in model.parameters() if weight.requires_grad}
        if model is reference or any(id(weight) in trained for weight in reference.parameters()):
            raise ValueError("the reference shares weights that are trained; build it as a model of its own")
        self.model, self.reference = model, reference.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.reference.eval()
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def saved_part(model: nn.Module) -> nn.Module:
    """Returns the module that a run's output is of: the job's model, without its reference."""
    if not isinstance(model, WithReference):
        return model
    inside = {*map(id, model.model.parameters()), *map(id, model.reference.parameters())}
    return model.model if inside.issuperset(map(id, model.parameters())) else model
