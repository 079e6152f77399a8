"""The planner's memory and traffic against the runtime's, for real widths and few layers."""

import pytest

from benchmarks.rehearsal.jobs import ENTRIES, case_of
from benchmarks.rehearsal.verdict import misses
from benchmarks.suite.models import SUITE
from tests import gpus
from tests.stand_in.rehearsal import rehearse

pytestmark = pytest.mark.skipif(gpus.are_real(), reason="the stand-in needs a torch without CUDA")


def shallow(model, batch, length=None, **config):
    return model._replace(batch=batch, length=length or model.length, config=model.config | config)


def pinned(model, stages=1, replicas=1, tensor=1, precision="bf16", params=None, **pins):
    pins = {"recompute": False, "placer": "dp", **({"sharded": False} if replicas > 1 else {}), **pins}
    degrees = {"stages": stages, "replicas": replicas, "tensor": tensor}
    return case_of(model, stages * replicas * tensor, precision, params, **degrees, **pins)


def check(cases):
    rehearsals = list(rehearse(cases))
    missed = [
        (case.assignment.spec.parallelism, miss, rank, one.plan.stages[rank.stage].peak_memory_bytes)
        for case, one in zip(cases, rehearsals, strict=True)
        for rank in one.ranks
        for miss in misses(one, rank)
    ]
    assert not missed
    return rehearsals


_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000, "num_hidden_layers": 2}
SMALL = shallow(ENTRIES["llama-3-8b"].model, 16, **_LLAMA_1B)
LLAMA = shallow(ENTRIES["llama-3-8b"].model, 32, num_hidden_layers=4)
MODELS = {
    "llama": {"model": LLAMA},
    "padded llama": {"model": LLAMA, "params": {"padded": True}},
    "llama in fp32": {"model": LLAMA, "precision": "fp32"},
    "frozen llama": {"model": LLAMA, "params": {"trained": "q_proj", "optimizer": "RMSprop"}},
    "tied qwen": {"model": shallow(SUITE["qwen2-1.5b"], 32, num_hidden_layers=6)},
    "gpt-2": {"model": shallow(SUITE["gpt2-xl"], 32, n_layer=6, n_head=20)},
    "bert": {"model": shallow(SUITE["bert-large"], 128, num_hidden_layers=6), "params": {"padded": True}},
    "mixtral": {"model": shallow(SUITE["mixtral-8x1b"], 32, num_hidden_layers=4)},
    "t5": {"model": shallow(SUITE["t5-3b"], 64, num_layers=3)},
    "vit": {"model": shallow(SUITE["vit-huge"], 512, num_hidden_layers=6)},
}
PINS = [
    {"microbatches": 16},
    {"replicas": 8, "microbatches": 1},
    {"replicas": 4, "microbatches": 2, "recompute": True},
    {"replicas": 8, "microbatches": 1, "sharded": True},
    {"replicas": 4, "microbatches": 2, "sharded": True, "recompute": True},
    {"tensor": 2, "microbatches": 16},
    {"stages": 2, "microbatches": 8, "schedule": "gpipe", "recompute": True},
    {"stages": 2, "replicas": 2, "microbatches": 8, "schedule": "interleaved"},
    {"stages": 3, "microbatches": 16, "schedule": "zero-bubble"},
    {"stages": 2, "replicas": 2, "tensor": 2, "microbatches": 8, "schedule": "1f1b", "sharded": True},
    {"replicas": 8, "expert": 4, "microbatches": 4},
]
CASES = {
    "llama": range(10),
    "padded llama": (3, 9),
    "llama in fp32": (0, 8),
    "frozen llama": (4, 9),
    "tied qwen": (2,),
    "gpt-2": (1, 6),
    "bert": (3, 8),
    "mixtral": (4, 8, 10),
    "t5": (6,),
    "vit": (1, 5),
}
"""Indices into `PINS`. Each takes about ten seconds."""


def test_predictions_hold_and_a_shortened_pipeline_stands_for_the_whole():
    pipeline = pinned(SMALL, stages=2, replicas=2, microbatches=8, schedule="zero-bubble")
    short, whole, sharded, _ = check(
        [
            pipeline,
            pipeline.model_copy(update={"shorten": False, "stages": [1]}),
            pinned(SMALL, replicas=4, microbatches=4, sharded=True),
            pinned(SMALL, tensor=2, replicas=2, microbatches=2, recompute=True),
        ]
    )
    for figure in ("peak_bytes", "sent_bytes", "flops"):
        assert getattr(short.ranks[1], figure) == pytest.approx(getattr(whole.ranks[0], figure), rel=1e-4)
    assert 4 * sharded.ranks[0].flops == pytest.approx(sharded.plan.step_flops, rel=0.05)

    rank = sharded.ranks[0]
    for factor in (0.85, 1.15):
        wrong = {"peak_bytes": factor * rank.peak_bytes, "sent_bytes": factor * rank.sent_bytes}
        assert misses(sharded, rank.model_copy(update=wrong)) == ["memory", "bytes sent"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_predictions_hold_under_each_kind_of_plan(name):
    check([pinned(**MODELS[name], **PINS[index]) for index in CASES[name]])


@pytest.mark.slow
@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the memory model misses these; see docs/reference/benchmarks.md",
)
@pytest.mark.parametrize(("name", "index"), [("tied qwen", 7), ("t5", 4)])
def test_predictions_that_do_not_hold_yet(name, index):
    check([pinned(**MODELS[name], **PINS[index])])


@pytest.mark.slow
def test_the_first_choice_for_llama_3_8b_fits_its_h100s():
    (rehearsal,) = check([case_of(*ENTRIES["llama-3-8b"])])
    assert max(rank.peak_bytes for rank in rehearsal.ranks) < 75 * 2**30
