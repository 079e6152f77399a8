"""Adds to a `Graph` what the planner must know of a program's experts."""

from collections.abc import Callable

from autostage.api.documents.graph import Graph, Scaled
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.costs.op_costs import CostCounter


def describe_experts(
    graph: Graph, dataflow: Dataflow, scaled: Callable[[Callable[[CostCounter], int]], Scaled]
) -> None:
    """`scaled` measures an amount at several batch sizes. The graph's ops are in the program's order."""
