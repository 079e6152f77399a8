"""The repeated layers of a whole model, which FSDP and recomputation treat one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the outermost members of each ModuleList and Sequential that have weights and share none."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def find(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            if not listed or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
                yield from find(f"{path}{name}.", child)
            elif (own := list(child.parameters())) and all(uses[id(p)] == 1 for p in own):
                yield path + name, child

    return dict(find("", model))
