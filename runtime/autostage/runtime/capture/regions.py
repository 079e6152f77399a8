"""Flattens `no_grad` and `autocast` regions into the main graph.

Export wraps each in a subgraph, where no analysis would see its ops and no cut could fall. Each op
instead remembers the regions that it was in, and enters them when it runs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.program import kind

_GRAD_MODE, _AUTOCAST = "wrap_with_set_grad_enabled", "wrap_with_autocast"

Region = tuple[str, tuple[Any, ...]]
NO_GRAD: Region = (_GRAD_MODE, (False,))


def inline_regions(module: fx.GraphModule, on_gpu: bool) -> None:
    graph = module.graph
    for node in [node for node in graph.nodes if kind(node) in (_GRAD_MODE, _AUTOCAST)]:
        at = next(index for index, argument in enumerate(node.args) if isinstance(argument, fx.Node))
        body = getattr(module, node.args[at].target)
        inline_regions(body, on_gpu)
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[at + 1 :], strict=True))
        operands = set(copies)
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(body.graph, copies)
        settings = tuple("cpu" if on_gpu and value == "cuda" else value for value in node.args[:at])
        for inner in copies.keys() - operands:
            copies[inner].meta["regions"] = [(kind(node), settings), *inner.meta.get("regions", ())]
        if isinstance(results, fx.Node):
            node.replace_all_uses_with(results)
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(node)


def grad_is_enabled(op: fx.Node) -> bool:
    modes = [settings[0] for name, settings in op.meta.get("regions", ()) if name == _GRAD_MODE]
    return modes[-1] if modes else True


def autocasts_to_bf16(op: fx.Node, outside: bool) -> bool:
    """Whether autocast to bf16 is on at the op, given whether it is `outside` of all regions."""
    for name, (device, *settings) in reversed(op.meta.get("regions", ())):
        if name == _AUTOCAST and device == "cpu":
            dtype, is_enabled = settings[:2]
            return is_enabled and dtype == torch.bfloat16
    return outside


def within_regions(op: fx.Node, target: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Wraps `target` so that it runs in the `no_grad` and `autocast` regions that the op was traced in."""
    regions: list[Region] = op.meta["regions"]

    def in_region(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for region in regions:
                stack.enter_context(_context(region, device))
            return target(*args, **kwargs)

    return in_region


def _context(region: Region, device: torch.device) -> AbstractContextManager[Any]:
    name, (first, *rest) = region
    if name == _GRAD_MODE:
        return torch.set_grad_enabled(first)
    # In a trace, "cpu" stands for the job's device.
    return torch.autocast(device.type if first == "cpu" else first, *rest)
