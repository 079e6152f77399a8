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
PINS = [
    *({"replicas": 8, "microbatches": 4, "shardLevel": level} for level in LEVELS),
    {"replicas": 16, "shards": 4, "microbatches": 1, "shardLevel": "optimizer"},
    {"replicas": 8, "shards": 4, "microbatches": 2, "shardLevel": "weights", "recompute": True},
    {"stages": 2, "replicas": 4, "microbatches": 4, "shardLevel": "weights", "schedule": "1f1b"},
]
BY_LAYER = {"replicas": 8, "microbatches": 2, "shardLevel": "weights"}


def test_predictions_hold():
    cases = [pinned(LLAMA, sharded=None, **pins) for pins in PINS]
    cases.append(pinned(LLAMA, sharded=None, params={"trained": "q_proj"}, **BY_LAYER))
    cases.append(pinned(TIED, sharded=None, **BY_LAYER))
    rehearsals = check([case.model_copy(update={"shorten": False}) for case in cases])
    assert all(one.plan.sharded and one.plan.runs_graph for one in rehearsals)
