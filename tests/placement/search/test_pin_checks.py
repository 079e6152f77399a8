"""A pin on a technique that cannot hold is refused with its own cause and remedy."""

import pytest

from autostage.api.documents.graph import Attention
from autostage.api.errors import UserError
from autostage.placement import plan
from autostage.placement.search.degrees import context_degrees
from tests.placement.builders import gpus, job, transformer

TOKENS = {"tokens_per_sample": 64, "context_limit": 64, "context_exchanges": ["all-to-all", "ring"]}
NO_RING = TOKENS | {"context_exchanges": ["all-to-all"], "context_reason": "a bias is learnt"}
HEADS, EXPERTS = {"contextExchange": "all-to-all"}, {"expert_limit": 12}
MUON = {"whole_weights_reason": "Muon reads each one whole"}


@pytest.mark.parametrize(
    ("fields", "spec", "message"),
    [
        ({}, job(2, context=2), "context is 2, but no attention over a sequence .*; remove the pin"),
        (TOKENS, job(16, context=16, **HEADS), "16 devices cannot divide an attention's 24 heads; use ring"),
        (TOKENS, job(16, context=8, tensor=2, **HEADS), r"\(context 8 x tensor 2\) cannot .*; use ring"),
        (TOKENS, job(4, context=4, tensor=1, **HEADS), "cannot divide an attention's 6 key-value heads"),
        (NO_RING, job(16, context=16), "24 heads, and a bias is learnt; use another parallelism.context"),
        ({}, job(2, expert=2), "expert is 2, but the model has no experts .*; remove the pin"),
        (EXPERTS, job(2, replicas=2, expert=4), "replicas x context, which is 2; make that a multiple of 4"),
        (EXPERTS, job(4, stages=1, batch=6, expert=4), "replicas x context must be a multiple of 4"),
        (EXPERTS, job(6, 36, shards=3, expert=2), "3 devices share a copy .* a multiple of the other"),
        ({}, job((1, 4), shards=3), "shards is 3, but .*globalBatchSize 32; use 1, 2 or 4"),
        ({}, job(4, size=16, shards=4), "replicas must be a multiple of the 4 shards"),
        ({}, job(2, shards=1, shardLevel="weights"), "shards is 1, but parallelism.shardLevel needs two"),
        ({}, job(3, stages=1, tensor=1, shardLevel="weights"), "parallelism.shardLevel is weights"),
        (MUON, job(2, shards=2), "parallelism.shards divides matrices .* Muon .*; remove the pin"),
        (MUON, job(2, shardLevel="optimizer"), "parallelism.shardLevel divides matrices"),
        ({"whole_reason": "it branches on data"}, job(2, shardLevel="gradients"), "on data; use weights"),
    ],
)
def test_the_refusal_names_the_cause_and_the_remedy(fields, spec, message):
    graph = transformer(**fields)
    for op in graph.ops:
        if op.module.endswith("act"):
            op.attention = Attention(heads=24, key_value_heads=6, query_bytes=(0, 8), key_value_bytes=(0, 2))
    with pytest.raises(UserError, match=message):
        plan(graph, gpus(), spec)


def test_one_stage_and_no_tensor_degree_keep_an_unfused_model_on_its_module():
    long = TOKENS | {"tokens_per_sample": 8192}
    assert context_degrees(transformer(**long), job(4, stages=1, tensor=1)) == [1]
    assert context_degrees(transformer(**long), job(4, stages=1)) == [1, 2, 4]
    assert context_degrees(transformer(**long, fused=True), job(4, stages=1, tensor=1)) == [1, 2, 4]
