"""Adds to a `Graph` what the planner must know of a program's experts."""

import math
from collections.abc import Callable
from functools import partial

from torch import fx

from autostage.api.documents.graph import Graph, Scaled
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.costs.op_costs import CostCounter
from autostage.runtime.capture.fusion.experts_weights import divisible_experts
from autostage.runtime.capture.program import arguments, value


def describe_experts(
    graph: Graph, dataflow: Dataflow, scaled: Callable[[Callable[[CostCounter], int]], Scaled]
) -> None:
    """`scaled` measures an amount at several batch sizes. The graph's ops are in the program's order."""
    program = dataflow.program
    mixtures = divisible_experts(program)
    stacked = {program.state[weight] for weights in mixtures.values() for weight in weights}
    for parameter in graph.parameters:
        parameter.stacks_experts = parameter.name in stacked
    for op in mixtures:
        graph.ops[program.index[op]].routed_bytes = scaled(partial(_routed_bytes, op))
    graph.expert_limit = math.gcd(*(len(value(weights[0])) for weights in mixtures.values())) or 1


def _routed_bytes(op: fx.Node, counter: CostCounter) -> int:
    given = arguments(op)
    pairs, width = math.prod(counter.shape(value(given["chosen"]))), counter.shape(value(op))[1]
    return int(pairs * width * given["compute_dtype"].itemsize)
