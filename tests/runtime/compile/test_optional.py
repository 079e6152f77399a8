"""Code that is compiled unasked is tried first, and whatever fails leaves the eager path and one line."""

import pytest
import torch
from torch import nn

from autostage.runtime.compile import compiler, trial
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.compile.optional import OptionalCompiler
from tests import gpus
from tests.runtime import harness
from tests.runtime.harness import job


@pytest.fixture
def compiling(monkeypatch):
    """Makes a compiler in this process for a backend. Gives it, and its notes."""
    heartbeat = CompileHeartbeat(lambda: None)

    def make(backend, varying=False):
        monkeypatch.setattr(compiler, "BACKEND", backend)
        notes = []
        return OptionalCompiler(varying, heartbeat, notes.append, torch.device("cpu")), notes

    with torch.fx.experimental._config.patch(use_duck_shape=True):
        yield make
    heartbeat.close()
    torch.compiler.reset()


def gated(values, weight):
    return (nn.functional.silu(values) * weight + 1,)


def arguments(rows=512):
    return torch.randn(rows, 64, requires_grad=True), nn.Parameter(torch.randn(64))


def counting(calls):
    return lambda graph, inputs: lambda *values: calls.append(None) or graph.forward(*values)


def assert_is_gated(part, *given):
    (actual,), (expected,) = part(*given), gated(*given)
    gradients = (torch.autograd.grad(result.sum(), given) for result in (actual, expected))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients)


def test_equal_layers_compile_once_after_the_warm_up_and_for_no_other_sizes(compiling):
    calls = []
    own, notes = compiling(counting(calls))
    parts = [own.shared("key", f"layers.{index}", gated) for index in range(80)]
    for part in parts:
        part(*arguments())
    assert own.compilations == 0
    own.accept(own.try_parts())
    calls.clear()
    for part in parts:
        assert_is_gated(part, *arguments())
    assert (own.compilations, own.compiled_functions, len(calls), notes) == (1, 1, 80, [])
    for rows in (7, 9, 512):
        assert_is_gated(parts[0], *arguments(rows))
    assert (own.compilations, len(calls), len(notes)) == (1, 81, 1)


def test_a_recomputed_call_gets_compiled_code_like_the_first(compiling):
    calls = []
    own, notes = compiling(counting(calls))
    part, (values, weight) = own.shared("key", "it", gated), arguments()
    part(values, weight)
    own.accept(own.try_parts())
    for held in (weight, weight.detach().requires_grad_()):
        assert_is_gated(part, values, held)
    assert (len(calls), notes) == (3, [])


def test_varying_lengths_share_the_code(compiling):
    calls = []
    own, notes = compiling(counting(calls), varying=True)
    part = own.shared("key", "it", gated)
    part(*arguments(64))  # by chance as many as the columns
    own.accept(own.try_parts())
    for rows in (5, 100):
        assert_is_gated(part, *arguments(rows))
    assert (own.compilations, len(calls), notes) == (1, 3, [])


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(context, values, backward, spare):
        context.backward = backward
        context.save_for_backward(torch.ones(spare))
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.backward(gradient), None, None


def _raising(error):
    def fail(*_):
        raise error

    return fail


def _then(backward=lambda gradient: gradient, spare=0, factor=1):
    return lambda graph, _: lambda *values: [_Passes.apply(factor * graph(*values)[0], backward, spare)]


FAULTS = {
    "Read-only file system": _raising(OSError(30, "Read-only file system")),
    "out of memory": lambda graph, inputs: _raising(torch.OutOfMemoryError("CUDA out of memory")),
    "no kernel": _then(backward=_raising(RuntimeError("no kernel for the backward pass"))),
    "other results": _then(factor=1.01),
    "other gradients": _then(backward=lambda gradient: 1.01 * gradient),
    "more memory": _then(spare=2**16),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_part_that_fails_its_trial_runs_eagerly(cause, compiling):
    own, notes = compiling(FAULTS[cause])
    part = own.shared("key", "it", gated)
    part(*arguments())
    own.accept(own.try_parts())
    assert_is_gated(part, *arguments())
    assert not own.compiled_functions and len(notes) == 1 and cause in notes[0]


@gpus.in_process
def test_a_part_that_peaks_higher_than_its_eager_code_fails_its_trial():
    def peaking(spare):
        def backward(gradient):
            return gradient + torch.empty(spare, dtype=torch.uint8, device="cuda")[0].zero_()

        return lambda *given: (_Passes.apply(gated(*given)[0], backward, 0),)

    call = trial.RecordedCall([each.detach().cuda().requires_grad_() for each in arguments()], "cuda")
    assert call.fault(gated, peaking(2**20), ()) is None
    assert "more memory" in call.fault(gated, peaking(trial.SPARE_BYTES + 2**20), ())


def test_a_trial_leaves_buffers_and_gradients_alone_and_needs_no_freed_weight(compiling):
    def counted(values, weight, count):
        count += 1
        return gated(values, weight)

    own, notes = compiling("aot_eager")
    part, (values, weight), count = own.shared("key", "it", counted, [2]), arguments(), torch.zeros(())
    part(values, weight, count)
    weight.untyped_storage().resize_(0)
    own.accept(own.try_parts())
    assert count == 1 and values.grad is weight.grad is None
    part(*arguments(), count)
    assert (count, own.compiled_functions, notes) == (2, 1, [])


def check(inner, output, training=None, faulty=False, tolerance=harness.TOLERANCE, **pins):
    """Trains as if the job were long enough to be compiled. Returns what the ranks said."""
    params = {"inner": inner, "faulty": faulty}
    assignment, events = job("compiled_jobs:unasked", params, training=training, device="gpu", **pins), []
    assert harness.graph_of(assignment).compiles_safely
    plan = harness.plan_of(assignment).model_copy(update={"compiled": True})
    actual = harness.train(assignment, output, plan, events.append)
    harness.assert_matches(actual, harness.plain(assignment), tolerance)
    return [event for event in events if isinstance(event, str) and ("ompile" in event or "eager" in event)]


FUSED = {"fuse": True}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inner", "training", "pins"),
    [
        ("zoo:llama", FUSED, {"microbatches": 2, "recompute": True}),
        ("compiled_jobs:normalised", {}, {"microbatches": 1}),
        ("language_models:ragged", {}, {"replicas": 2, "sharded": False}),
        ("zoo:llama", FUSED, {"replicas": 2, "sharded": True, "shardLevel": "weights", "recompute": True}),
        ("zoo:llama", FUSED, {"tensor": 2, "sequence": True}),
        ("zoo:llama", FUSED, {"context": 2}),
        ("zoo:mixtral", FUSED, {"replicas": 2, "expert": 2}),
        ("zoo:gpt2", {}, {"stages": 2, "microbatches": 2, "schedule": "zero-bubble"}),
    ],
    ids=["one", "module", "ragged", "sharded", "sequence", "context", "experts", "stages"],
)
@pytest.mark.quick_cases(1)
def test_each_technique_keeps_its_result_and_its_compiled_code(inner, training, pins, tmp_path):
    (said,) = check(inner, tmp_path, training=training, **pins)
    assert said.startswith("Compiled")


@pytest.mark.gpu
@pytest.mark.slow
def test_in_bf16(tmp_path):
    (said,) = check("zoo:llama", tmp_path, training={"precision": "bf16"}, tolerance=0.05, microbatches=2)
    assert said.startswith("Compiled")


@pytest.mark.gpu
@pytest.mark.slow
def test_a_tensor_group_falls_back_together_and_waits_for_a_slow_compiler(tmp_path):
    (said,) = check("zoo:gpt2", tmp_path, training={"peerTimeoutSeconds": 8}, faulty=True, tensor=2)
    assert "eagerly" in said and "the compiler is broken" in said
