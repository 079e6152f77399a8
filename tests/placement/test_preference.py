"""Between plans within 2% of each other, the planner takes the simpler."""

from autostage.placement import plan
from tests.placement.builders import gpus, job, transformer


def test_sharding_is_chosen_only_where_it_gains_two_percent():
    topology, gains = gpus(2), []
    for tokens in (256, 1024, 4096):
        graph = transformer(layers=4, width=2048, tokens=tokens, fused=True)
        plain, sharded, found = (
            plan(graph, topology, job(2, 8, size=1, replicas=2, sharded=pin)) for pin in (False, True, None)
        )
        gains.append(plain.step_seconds / sharded.step_seconds)
        assert found.sharded == (gains[-1] > 1.02), gains
    assert max(gains) > 1.02 and any(1 < gain < 1.02 for gain in gains), gains
