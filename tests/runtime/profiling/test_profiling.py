"""Measured op times: what is timed, how the budget is spent, and what a resumed run does with them."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from autostage import placement
from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.cli.commands.run import run
from autostage.runtime import local
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.program import kind
from autostage.runtime.profiling import trials
from autostage.runtime.profiling.operands import OperandPool, operands
from autostage.runtime.profiling.request import ProfileRequest, has_choices, read_stored
from autostage.runtime.tracer.trace import trace_program
from tests.runtime import harness
from tests.runtime.harness import job

AMPLE_SECONDS = 1000


def measure(assignment):
    harness.start(assignment.spec)
    (node,) = local.this_machine(assignment.spec).nodes
    node.free_devices = 2  # Threads that wait for each other crawl on a busy machine.
    return local.trace_and_measure(assignment, ProfileRequest(node, budget_seconds=AMPLE_SECONDS))


def assert_all_timed(graph, profile):
    assert {op.kind for op in graph.ops if op.timing not in profile.timings} <= {
        "input",
        "scaled_total",
        "attention_mask",
    }
    assert profile.update_seconds_per_byte is not None


@pytest.mark.parametrize("model", ["language_models:language_model", "zoo:unet"])
def test_every_op_runs_on_made_up_inputs(model):
    assert_all_timed(*measure(job(model)))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.quick_cases(1)
def test_every_op_runs_on_cuda(precision):
    assignment = job("zoo:llama", training={"precision": precision}, device="gpu")
    graph, profile = measure(assignment)
    assert_all_timed(graph, profile)
    assert placement.plan(
        graph, local.this_machine(assignment.spec), assignment.spec, profiles=[profile]
    ).measured


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_layer_is_timed_with_the_weight_that_a_step_gives_it(precision, dtype):
    assignment = job("stacked_layers:stack", {"widths": [8, 8]}, training={"precision": precision})
    _, program = trace_program(harness.training_of(assignment), assignment.spec)
    linear = next(op for op in program.ops if kind(op) == "linear")
    arguments, _, _ = operands(
        Dataflow(program), linear, program.sizes.values_at(2), OperandPool(torch.device("cpu"))
    )
    assert arguments[1].dtype == dtype


def test_equal_layers_share_a_class_and_one_larger_than_memory_is_left_out():
    graph, profile = measure(job("stacked_layers:stack", {"widths": [8, 8, 8, 8, 2**14, 2**22, 8]}))
    first, second, third, _, huge, _ = (op.timing for op in graph.ops if op.kind == "linear")
    assert first != second == third  # The first computes no gradient for its input.
    assert {first, second} <= profile.timings.keys()
    assert huge not in profile.timings


def test_the_users_own_function_is_not_run_and_a_model_without_a_graph_is_timed_whole():
    graph, _ = measure(job("odd_habits:odd", {"habit": "autograd function"}))
    assert [op.timing for op in graph.ops if op.kind == "autograd_function"] == [None]
    graph, profile = measure(job("odd_habits:odd", {"habit": "branch on values"}))
    assert graph.whole_reason
    assert_all_timed(graph, profile)


def test_a_crash_while_measuring_leaves_the_estimates():
    graph, profile = measure(job("stacked_layers:stack", {"widths": [32, 32], "crash": True}))
    assert "linear" in [op.kind for op in graph.ops]
    assert profile is None


@pytest.fixture
def subject(monkeypatch):
    """Makes ops that only advance a made-up clock, twice as far on their first run."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(trials, "time", clock)

    def make(key, seconds, guess=None):
        seen = set()

        def once(size):
            if math.isnan(seconds):
                raise IndexError
            taken = seconds * size * (1 if size in seen else 2)
            seen.add(size)
            clock.now += taken
            return taken / 4, 3 * taken / 4

        return trials.TimingTarget(key, once, {size: (guess or seconds) * size for size in (1, 4)})

    make.clock = clock
    return make


def test_trials_leave_out_the_first_run_and_an_op_that_fails(subject):
    timings = trials.run_trials([subject(0, math.nan, guess=0.001), subject(1, 0.004)], 2)
    assert list(timings) == [1]
    assert (timings[1].samples, timings[1].forward_seconds) == ([1, 4], pytest.approx([0.001, 0.004]))
    assert timings[1].backward_seconds == pytest.approx([0.003, 0.012])


@pytest.mark.parametrize("guess", [0.04, 0.004], ids=["good guesses", "ten times too low"])
def test_the_budget_goes_to_the_first_subjects_that_it_can_pay_for(guess, subject):
    subjects = [subject(0, 100.0), *(subject(key, 0.04, guess) for key in range(1, 100))]
    timed = sorted(trials.run_trials(subjects, 2))
    assert timed == list(range(1, len(timed) + 1))
    assert len(timed) >= 5
    assert subject.clock.now <= 2.05


@pytest.mark.parametrize(
    ("pins", "most", "expected"),
    [
        ({"microbatches": 2}, 1, False),
        ({"microbatches": 1, "replicas": 2}, 2, False),
        ({"microbatches": 1}, 2, True),
        ({"microbatches": 2, "stages": 2}, 2, True),
        ({}, 1, True),
    ],
)
def test_nothing_is_measured_where_the_pins_leave_no_choice(pins, most, expected):
    training = {"steps": 1, "globalBatchSize": 8}
    spec = JobSpec(entrypoint="a:b", training=training, devices={"max": most}, parallelism=pins)
    assert has_choices(spec) == expected


def test_a_resumed_run_keeps_its_profile_while_that_holds(tmp_path):
    output, stored = tmp_path / "out", tmp_path / "out" / "profile.json"

    def train(steps, **params):
        spec = job("stacked_layers:stack", params, training={"steps": steps}).spec
        harness.start(spec)
        header = {
            "apiVersion": "autostage.dev/v1alpha1",
            "kind": "AutoParallelJob",
            "metadata": {"name": "a"},
        }
        (tmp_path / "job.yaml").write_text(
            json.dumps({**header, "spec": spec.model_dump(exclude_unset=True)})
        )
        run(tmp_path / "job.yaml", output)
        return Plan.from_json((output / "plan.json").read_text())

    plan, profile = train(1), stored.read_text()
    assert plan.measured
    assert (train(2), stored.read_text()) == (plan.model_copy(update={"steps": 2}), profile)

    with pytest.raises(UserError, match="different model"):
        train(3, widths=[8, 4])
    assert stored.read_text() == profile

    stored.write_text(profile[: len(profile) // 2])
    assert train(3).measured
    assert read_stored(output).timings
