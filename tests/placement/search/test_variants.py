"""A search of many configs takes short cuts, and must still find what the whole search does."""

import math

import pytest

from autostage.api.documents.graph import Attention, TokenWork
from autostage.placement import plan
from autostage.placement.candidates.preference import Preference
from autostage.placement.candidates.problem import Problem
from autostage.placement.search import joint, variants
from tests.placement.builders import GIB, gpus, job, node, transformer


def long_model(tokens):
    fields = {"tokens_per_sample": tokens, "context_limit": 4, "context_exchanges": ["all-to-all", "ring"]}
    graph = transformer(layers=8, width=2048, tokens=tokens, fused=True, **fields)
    for op in graph.ops[1:]:
        op.in_context = TokenWork()
        op.in_sequence = TokenWork() if op.tensor_block is None else None
        if op.module.endswith("act"):
            op.flops = op.backward_flops = (0, 2048 * tokens**2)
            sizes = {"query_bytes": (0, 8192 * tokens), "key_value_bytes": (0, 2048 * tokens)}
            op.attention = Attention(heads=32, key_value_heads=8, **sizes)
    return graph


@pytest.mark.parametrize(("tokens", "batch", "memory"), [(65536, 2, 12), (8192, 16, 9)])
@pytest.mark.quick_cases(1)
def test_the_short_cuts_lose_little(tokens, batch, memory, monkeypatch):
    graph = long_model(tokens)
    topology = gpus(*(node(name, 4, device_memory_bytes=memory * GIB) for name in "ab"))

    def score(many):
        for module in (joint, variants):
            monkeypatch.setattr(module, "MANY_CONFIGS", many)
        found = plan(graph, topology, job(8, batch, placer="dp"))
        return Preference("Auto").score(Problem(graph, topology, "fp32").split_of(found))

    assert score(0) <= 1.01 * score(math.inf)
