"""The planner's memory and traffic against the runtime's, at each level and degree of sharding."""

import pytest

from tests import gpus
from tests.benchmarks.test_rehearsal import ENTRIES, SUITE, check, pinned, shallow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(gpus.are_real(), reason="the stand-in needs a torch without CUDA"),
]

LEVELS = ("optimizer", "gradients", "weights")
LLAMA = shallow(ENTRIES["llama-3-8b"].model, 32, 2048, num_hidden_layers=3)
"""Its embedding and its head are each larger than two layers."""
TIED = shallow(SUITE["qwen2-1.5b"], 32, 2048, num_hidden_layers=4)
CASES = {
    "levels": [(LLAMA, {"replicas": 8, "microbatches": 4, "shardLevel": level}) for level in LEVELS],
    "degrees": [
        (LLAMA, {"replicas": 16, "shards": 4, "microbatches": 1, "shardLevel": "optimizer"}),
        (LLAMA, {"replicas": 8, "shards": 4, "microbatches": 2, "shardLevel": "weights", "recompute": True}),
        (LLAMA, {"stages": 2, "replicas": 4, "microbatches": 4, "shardLevel": "weights", "schedule": "1f1b"}),
    ],
    "tied": [
        (TIED, {"replicas": 8, "microbatches": 2, "shardLevel": "optimizer"}),
        (TIED, {"replicas": 8, "microbatches": 2, "shardLevel": "weights"}),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_predictions_hold(name):
    cases = [pinned(model, sharded=None, **pins) for model, pins in CASES[name]]
    rehearsals = check([case.model_copy(update={"shorten": False}) for case in cases])
    assert all(one.plan.sharded and one.plan.runs_graph for one in rehearsals)
