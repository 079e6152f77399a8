"""Recomputation by op and by layer: exact whichever ops are kept, and under the planner's own choices."""

import gc
import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autostage.api.documents.plan import Chunk
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.capture.program import kind
from autostage.runtime.compile.compiler import Compiler
from autostage.runtime.compile.graphs import compiled_graph
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.model.deferred_init import build_materialized, state_tensors
from autostage.runtime.parallel.chunks.replay import Replayed, Tape
from autostage.runtime.parallel.data_parallel.traced_loss import TracedLoss
from autostage.runtime.tracer.trace import training_layout
from tests.runtime import harness
from tests.runtime.harness import job


class OneChunk:
    """A job's whole graph in this process."""

    def __init__(self, entrypoint, params=None, precision="fp32"):
        self.assignment = job(entrypoint, params, training={"precision": precision})
        self.training = harness.training_of(self.assignment)
        self.layout = training_layout(self.training, self.assignment.spec)
        model = build_materialized(self.training.model, 0)
        self.dataflow = Dataflow(LossExporter(self.training, model, self.layout, precision).trace())
        self.ops = self.dataflow.program.ops

    def run(self, speedup=None, **listed):
        """Returns the losses, gradients and buffers after two forward passes and their backward passes."""
        model = build_materialized(self.training.model, 0)
        plan = SimpleNamespace(
            stages=[SimpleNamespace(recompute=bool(listed))],
            chunks=[Chunk(stage=0, start=0, stop=len(self.ops), **listed)],
            microbatches=1,
            streams=False,
        )
        parallel = SimpleNamespace(device=torch.device("cpu"), plan=plan)
        setup = SimpleNamespace(
            spec=self.assignment.spec, layout=self.layout, parallel=parallel, speedups=speedup
        )
        loss = TracedLoss(setup, self.dataflow, model, state_tensors(model))
        torch.manual_seed(1)
        samples = [[self.training.dataset[at + i] for i in range(4)] for at in (0, 4)]
        losses = [loss(self.layout.samples.collate(part), None) for part in samples]
        for one in losses:
            one.backward()
        gradients = [weight.grad for weight in model.parameters()]
        return [one.detach() for one in losses], gradients, list(model.buffers()), torch.get_rng_state()


@pytest.mark.parametrize(
    ("entrypoint", "params", "precision"),
    [
        ("zoo:gpt2", {"dropout": 0.2}, "bf16"),
        ("zoo:resnet", {}, "fp32"),
        ("zoo:llama", {}, "bf16"),
        ("zoo:mixtral", {"balanced": True}, "fp32"),
        ("zoo:unet", {}, "bf16"),
        ("zoo:lstm", {}, "fp32"),
        ("odd_habits:odd", {"habit": "autograd function"}, "fp32"),
        ("odd_habits:odd", {"habit": "tensor hook"}, "fp32"),
        *(("random_graphs:random_net", {"seed": seed}, "fp32") for seed in range(4)),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_the_result_is_the_same_whichever_ops_are_kept(entrypoint, params, precision):
    chunk, rng = OneChunk(entrypoint, params, precision), random.Random(0)
    expected, cuts = chunk.run(), list(chunk.dataflow.legal_cuts)
    for share in (0, 0.3, 0.7, 0.9):
        starts = sorted(rng.sample(cuts, min(len(cuts), 3)))
        kept = [index for index in range(len(chunk.ops)) if rng.random() < share]
        actual = chunk.run(segment_starts=starts, plain_segments=starts[1:2], kept_ops=kept)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_compiled_runs_of_recomputed_ops_give_the_same_result(monkeypatch):
    monkeypatch.setattr("autostage.runtime.compile.compiler.BACKEND", "aot_eager")
    chunk, heartbeat = OneChunk("zoo:llama"), CompileHeartbeat(lambda: None)
    compiler = Compiler(False, heartbeat, lambda _: None)
    kept = [index for index, op in enumerate(chunk.ops) if kind(op) == "linear"]
    try:
        actual = chunk.run(partial(compiled_graph, compiler), kept_ops=kept)
    finally:
        heartbeat.close()
        torch.compiler.reset()
    assert compiler.compiled_functions
    torch.testing.assert_close(actual, chunk.run(), rtol=1e-4, atol=1e-6)


class CountedOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def test_kept_ops_run_once_and_the_others_twice_and_nothing_is_left_behind():
    chunk = OneChunk("zoo:llama")
    kept = [index for index, op in enumerate(chunk.ops) if kind(op) == "linear"]
    gc.collect()
    gc.disable()
    try:
        with CountedOps() as plain:
            chunk.run()
        with CountedOps() as selective:
            chunk.run(kept_ops=kept)
        assert not any(type(one) is Tape for one in gc.get_objects())
    finally:
        gc.enable()
    assert selective.calls["mm"] == plain.calls["mm"] > 0
    assert selective.calls["silu"] == 2 * plain.calls["silu"] > 0


@pytest.mark.parametrize("tokens", [3, 0])
def test_a_rank_without_tokens_replays_like_its_peers_since_that_may_take_collectives(tokens):
    runs, tape, weight = [], Tape(torch.device("cpu")), torch.ones(4, requires_grad=True)

    def exchange(x):
        runs.append(len(x))
        return [x + 1]

    run = Replayed(SimpleNamespace(inputs=["x"], outputs=["y"], function=exchange), False, set(), set())
    (result,) = tape.run_kept(lambda y: [y * weight], tape.run_replayed(run, [torch.ones(tokens, 4)]))
    tape.close()
    result.sum().backward()
    assert (runs, weight.grad.tolist()) == ([tokens] * 2, [2 * tokens] * 4)


@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("llama", {"stages": 2, "microbatches": 2, "recomputeOps": "elementwise"}),
        ("gpt2", {"tensor": 2, "recomputeOps": "non-attention", "recomputeLayers": 0.5}),
        ("llama", {"tensor": 2, "sequence": True, "recomputeOps": "elementwise"}),
        ("llama", {"tensor": 2, "sequence": True, "context": 2, "recomputeOps": "non-attention"}),
        ("mixtral", {"replicas": 2, "expert": 2, "recomputeOps": "non-attention"}),
        ("mixtral", {"replicas": 2, "shardLevel": "weights", "recomputeOps": "elementwise"}),
        pytest.param(
            "llama", {"replicas": 2, "recomputeLayers": 0.5, "device": "gpu"}, marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_a_pinned_choice_trains_as_plain_pytorch_does(family, pins, tmp_path):
    assignment = job(f"zoo:{family}", **pins)
    plan = harness.plan_of(assignment)
    assert all(stage.recompute for stage in plan.stages) and any(chunk.kept_ops for chunk in plan.chunks)
    harness.check(assignment, tmp_path, plan)
