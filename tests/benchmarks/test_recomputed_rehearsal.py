"""The planner's memory, traffic and FLOPs against the runtime's, where stages recompute some of their ops."""

import pytest

from benchmarks.rehearsal.jobs import case_of
from tests import gpus
from tests.benchmarks.test_rehearsal import SMALL, SUITE, check, shallow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(gpus.are_real(), reason="the stand-in needs a torch without CUDA"),
]

_NARROW = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA = shallow(SMALL, 2, 8192, num_hidden_layers=6, **_NARROW)
"""Most of its memory is activations."""
MIXTRAL = shallow(SUITE["mixtral-8x1b"], 8, 8192, num_hidden_layers=7, **_NARROW)
"""So many layers that the reserve for uneven routing is a small part."""
ELEMENTWISE, PRODUCTS = {"recomputeOps": "elementwise"}, {"recomputeOps": "non-attention"}
CASES = {
    "ops and layers": [
        (LLAMA, ELEMENTWISE),
        (LLAMA, {"stages": 2, "schedule": "1f1b", "recomputeLayers": 0.5}),
    ],
    "shared tokens": [
        (LLAMA, {"tensor": 2, "sequence": True, **PRODUCTS}),
        (LLAMA, {"context": 2, "contextExchange": "ring", **PRODUCTS}),
        (LLAMA, {"context": 2, "contextExchange": "all-to-all", **ELEMENTWISE}),
    ],
    "experts": [
        (MIXTRAL, {"replicas": 2, "expert": 2, **ELEMENTWISE}),
        (MIXTRAL, {"replicas": 2, "expert": 2, "recompute": True}),
    ],
}


def case(model, pins):
    degrees = {name: pins.get(name, 1) for name in ("stages", "replicas", "context", "tensor")}
    devices = degrees["stages"] * degrees["replicas"] * degrees["context"] * degrees["tensor"]
    return case_of(model, devices, **degrees | {"microbatches": 2, "placer": "dp", "sharded": False} | pins)


@pytest.mark.parametrize("name", CASES)
def test_predictions_hold(name):
    for rehearsal in check([case(*one) for one in CASES[name]]):
        for rank in rehearsal.ranks:
            assert rehearsal.plan.stages[rank.stage].product_flops == pytest.approx(rank.flops, rel=0.03)
