"""The larger inputs on which the planner is timed."""

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.chain import Chain
from benchmarks.planning import refined
from tests.placement.builders import transformer


def test_a_refined_graph_has_the_same_work_and_ten_times_the_cuts():
    graph = transformer()
    finer = Graph.model_validate(refined(graph, 10).model_dump())
    assert Chain(finer, OpSharing()).atoms == 10 * Chain(graph, OpSharing()).atoms
    for amount in ("flops", "backward_bytes_moved", "saved_bytes"):
        before, after = (np.sum([getattr(op, amount) for op in g.ops], axis=0) for g in (graph, finer))
        np.testing.assert_allclose(after, before, rtol=1e-3)
