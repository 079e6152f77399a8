"""The planner's memory and traffic against the runtime's, where ranks divide a sample's tokens."""

import pytest

from benchmarks.rehearsal.jobs import ENTRIES, case_of
from tests import gpus
from tests.benchmarks.test_rehearsal import check, shallow

pytestmark = pytest.mark.skipif(gpus.are_real(), reason="the stand-in needs a torch without CUDA")

LLAMA = shallow(ENTRIES["llama-3-8b"].model, 2, 32768, num_hidden_layers=2, vocab_size=32768)


def divided(context, tensor, exchange, padded, recompute=False):
    pins = {"stages": 1, "replicas": 1, "microbatches": 2, "sharded": False, "placer": "dp"}
    pins |= {"context": context, "contextExchange": exchange, "tensor": tensor, "recompute": recompute}
    pins |= {"sequence": True} if tensor > 1 else {}
    return case_of(LLAMA, context * tensor, params={"padded": padded}, **pins)


@pytest.mark.slow
def test_predictions_hold_for_both_exchanges():
    """A mask for all pairs of tokens would take 3 GiB, which the ring's prediction has no room for."""
    check([divided(4, 1, "ring", padded=True), divided(2, 2, "all-to-all", padded=False, recompute=True)])
