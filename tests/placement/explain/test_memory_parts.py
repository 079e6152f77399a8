import pytest

from autostage.placement import plan
from tests.placement.builders import gpus, job, transformer


@pytest.mark.parametrize(
    ("pins", "state_share"),
    [
        ({"replicas": 4, "sharded": False}, 1),
        ({"replicas": 4, "sharded": True}, 1 / 4),
        ({"replicas": 4, "shards": 2, "shardLevel": "gradients"}, 1 / 2),
        ({"stages": 4, "schedule": "interleaved"}, 1),
        ({"replicas": 4, "sharded": False, "offload": True}, 0),
    ],
)
def test_the_parts_add_up_to_what_must_fit(pins, state_share):
    graph = transformer()
    chosen = plan(graph, gpus(4), job(4, **pins))
    for stage in chosen.stages:
        assert sum(stage.memory.by_name.values()) == pytest.approx(stage.required_memory_bytes, abs=8)
        assert stage.memory.activations_bytes > 0
    state = 2 * sum(parameter.size_bytes for parameter in graph.parameters)
    assert sum(stage.memory.optimizer_bytes for stage in chosen.stages) == pytest.approx(
        state * state_share, rel=0.01
    )
