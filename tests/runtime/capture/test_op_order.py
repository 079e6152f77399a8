"""Any order that the tracer allows trains as plain PyTorch does."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autostage.api.errors import UserError
from autostage.placement.costs.chain import reordered
from autostage.runtime import Training
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import why_order_is_illegal
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.model.deferred_init import build_deferred, state_tensors
from autostage.runtime.parallel.chunks.fragments import Fragment
from autostage.runtime.tracer.trace import capture, trace, training_layout
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs.language_models import Block
from tests.runtime.jobs.regressions import WIDTH, layer, regression
from tests.runtime.jobs.zoo import VOCABULARY, padded_text, sgd
from tests.runtime.parallel.branched_plans import random_order


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(0.0), layer()) for _ in range(2)
        )
        self.head = nn.Linear(2 * WIDTH, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(torch.cat([tower(input_ids) for tower in self.towers], -1))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def towers():
    return Training(Towers, padded_text(), sgd, eval_dataset=padded_text()[:7])


class Entangled(nn.Module):
    """Its branches share no values, but they do share memory, statistics and the random stream."""

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(6))
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        shared = self.layers[0](x) * 1.0
        before = self.dropout(self.layers[1](shared + 1))
        other = self.dropout(self.layers[2](x))
        shared[:, : WIDTH // 2].add_(self.layers[3](x)[:, : WIDTH // 2])
        after = self.layers[4](shared + 1)
        first = self.norm(before)
        return first + self.norm(other) * after + self.layers[5](x)


def entangled(dropout=0.0):
    return regression(lambda: Entangled(dropout))


def shuffled_plan(assignment, seed):
    graph, plan, draw = harness.graph_of(assignment), harness.plan_of(assignment), random.Random(seed)
    order, starts = random_order(graph, draw, plan.tensor)
    assert order != sorted(order)
    cuts = [starts[len(starts) * index // len(plan.chunks)] for index in range(1, len(plan.chunks))]
    return harness.cut_at(plan, *cuts).model_copy(update={"op_order": order})


@pytest.mark.parametrize(
    "pins",
    [{"stages": 3, "schedule": "zero-bubble"}, {"stages": 2, "tensor": 2, "recompute": True}],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_towers_side_by_side_train_and_evaluate(pins, tmp_path):
    assignment = job("tests.runtime.capture.test_op_order:towers", microbatches=4, placer="dp", **pins)
    _, expected = harness.check(assignment, tmp_path, shuffled_plan(assignment, seed=0))
    loss = harness.plain_loss(towers(), expected.model.eval(), towers().eval_dataset).item()
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)


def test_writes_to_aliases_and_a_shared_batch_norm(tmp_path):
    assignment = job(
        "tests.runtime.capture.test_op_order:entangled", stages=3, microbatches=2, schedule="1f1b"
    )
    actual, expected = harness.check(assignment, tmp_path, shuffled_plan(assignment, seed=1))
    for name in ("norm.running_mean", "norm.running_var", "norm.num_batches_tracked"):
        torch.testing.assert_close(actual.weights[name], expected.weights[name])


@pytest.fixture(scope="module")
def traced():
    training, spec = entangled(dropout=0.5), job("tests.runtime.capture.test_op_order:entangled").spec
    tracer = LossExporter(
        training, build_deferred(training.model, 0).model, training_layout(training, spec), "fp32"
    )
    return trace(training, spec), capture(tracer, spec)[0]


def test_every_allowed_order_draws_and_computes_the_same_and_keeps_its_cuts(traced):
    graph, program = traced
    model, (inputs, targets) = (
        Entangled(0.5),
        torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(0)),
    )
    torch.manual_seed(0)
    expected = F.mse_loss(model(inputs), targets)
    for seed in range(30):
        order, _ = random_order(graph, random.Random(seed))
        cuts = [i + 1 for i, op in enumerate(reordered(graph, order).ops) if op.cut_after]
        assert why_order_is_illegal(order, cuts, program) is None
        moved = program.reordered(order)
        ops = moved.ops[len(moved.inputs) :]
        run = Fragment(Dataflow(moved), ops, moved.inputs, [moved.loss], torch.device("cpu"))
        torch.manual_seed(0)
        assert (
            run(state_tensors(model), moved.sizes.values_at(8), inputs, targets, torch.ones(1))[0] == expected
        )


def test_orders_that_break_a_rule_are_named(traced):
    graph, program = traced
    own = list(range(len(graph.ops)))
    careless = graph.model_copy(update={"ops": [op.model_copy(update={"after": []}) for op in graph.ops]})
    assert "before" in why_order_is_illegal(random_order(careless, random.Random(0))[0], [], program)
    assert "once" in why_order_is_illegal([*own[:-1], 0], [], program)
    assert "batch" in why_order_is_illegal([1, 0, *own[2:]], [], program)
    assert "no chunk can start" in why_order_is_illegal(own, [1], program)


def test_a_plan_with_a_wrong_order_is_refused(tmp_path):
    assignment = job("tests.runtime.capture.test_op_order:entangled", stages=2, microbatches=2)
    with pytest.raises(UserError, match="opOrder does not suit"):
        harness.train(assignment, tmp_path, harness.plan_of(assignment).model_copy(update={"op_order": [0]}))
