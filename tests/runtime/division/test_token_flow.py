"""Which ops run on a rank's own tokens, and what the planner is told of that."""

import pytest

from autostage import placement
from autostage.api.errors import UserError
from autostage.runtime import local
from tests.runtime import harness
from tests.runtime.harness import job


def gathering(graph):
    """The kinds of the ops that need more than a few numbers from the other ranks."""
    return {op.kind for op in graph.ops if op.in_context and op.in_context.gathered_bytes[1]}


def test_shifted_logits_of_varying_length_are_never_gathered():
    graph = harness.graph_of(job("long_contexts:written", {"data": "ragged"}))
    assert not gathering(graph)
    assert all(op.in_context.is_divided for op in graph.ops if op.kind in ("linear", "cross_entropy_loss"))
    assert (graph.tokens_per_sample, graph.context_exchanges) == (14, ["all-to-all", "ring"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_no_op_of_a_fused_language_model_needs_all_tokens(family):
    params = {"family": family, "data": "ragged", "num_hidden_layers": 1}
    graph = harness.graph_of(job("long_contexts:language_model", params, training={"fuse": True}))
    assert not gathering(graph)
    (attention,) = (op.attention for op in graph.ops if op.attention)
    assert (attention.heads, attention.key_value_heads) == (4, 4 if family == "gpt2" else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entrypoint", "params", "pins", "cause"),
    [
        ("zoo:two_towers", {}, {}, "no attention"),
        ("long_contexts:written", {"habits": ["bias"]}, {"contextExchange": "ring"}, "attention's bias"),
        ("long_contexts:written", {}, {"contextExchange": "all-to-all", "context": 3}, "heads"),
    ],
)
def test_a_pin_that_cannot_be_met_is_refused_with_its_cause(entrypoint, params, pins, cause):
    assignment = job(entrypoint, params, **{"context": 2, **pins})
    with pytest.raises(UserError, match=cause):
        placement.plan(harness.graph_of(assignment), local.this_machine(assignment.spec), assignment.spec)
