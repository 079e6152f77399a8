"""The boxes say what the graph and the plan say, however far they are folded."""

import random

import pytest

from autostage.api.documents.plan import Chunk
from autostage.report.figures.boxes import boxes_of
from autostage.report.figures.folding import Fold, Folding
from autostage.report.figures.model import model_figure
from autostage.report.figures.modules import ModuleTree
from autostage.report.inputs import ReportInputs
from tests.placement.builders import gpus, random_graph, towers, transformer
from tests.report.subjects import DEEP, deep_plan, inception, planned


def ancestors(inputs):
    found = []
    for own in inputs:
        found.append(set(own).union(*(found[source] for source in own)))
    return found


def shuffled(graph, rng):
    """On any stages, in any order. Folding asks no more of a plan."""
    order = rng.sample(range(len(graph.ops)), len(graph.ops))
    cuts = [0, *sorted(rng.sample(range(1, len(order)), 3)), len(order)]
    chunks = [Chunk(stage=rng.randrange(3), start=cuts[i], stop=cuts[i + 1]) for i in range(4)]
    plan = deep_plan().model_copy(
        update={"chunks": chunks, "op_order": order, "branched": rng.random() < 0.5}
    )
    return plan, {order[at]: chunk.stage for chunk in chunks for at in range(chunk.start, chunk.stop)}


@pytest.mark.parametrize("seed", range(20))
def test_each_weight_is_in_one_box_on_its_stage_after_all_that_feed_it(seed):
    rng = random.Random(seed)
    graph = random_graph(rng, rng.choice([8, 60, 300]))
    for op in graph.ops[1:]:
        op.module = ".".join(rng.choices(["0", "1", "2", "a"], k=rng.randrange(4)))
    plan, stage_of = shuffled(graph, rng)
    modules = ModuleTree(graph, plan)
    folds = Folding(modules).folds()

    fold_of = {op: index for index, fold in enumerate(folds) for op in fold.ops}
    assert len(fold_of) == sum(len(fold.ops) for fold in folds)
    assert all(len({stage_of[op] for op in fold.ops}) == 1 for fold in folds)
    assert all(modules.stage_of[op] == stage_of[op] for op in fold_of)
    trained = [
        i for i, op in enumerate(graph.ops) if any(graph.parameters[p].trainable for p in op.parameters)
    ]
    before_op, before_fold = ancestors(op.inputs for op in graph.ops), ancestors(f.sources for f in folds)
    for op in trained:
        feeding = {fold_of[source] for source in before_op[op].intersection(trained)}
        assert feeding <= before_fold[fold_of[op]] | {fold_of[op]}


def test_repeated_blocks_are_one_box_for_each_stage_and_are_shown_once():
    figure = model_figure(ReportInputs("deep", deep_plan(), DEEP), 1080)
    stacks = [placed.box for placed in figure.drawing.boxes if placed.box.stacked]
    assert [box.stage for box in stacks] == [0, 1, 2, 3]
    assert sum(float(box.detail[1:].split()[0]) for box in stacks) == pytest.approx(80, abs=0.2)
    assert len(figure.drawing.boxes) < 10
    [block] = figure.blocks
    assert block.copies == 80
    assert [placed.title for placed in block.drawing.boxes] == [
        "input",
        "norm",
        "up",
        "act",
        "down",
        "pointwise",
    ]
    assert any(line.bypass for line in block.drawing.lines)


def test_a_residual_outside_the_blocks_does_not_keep_them_apart():
    graph = transformer(layers=30)
    for op in graph.ops:
        op.module = "" if op.module.count(".") == 1 else op.module
    assert len(Folding(ModuleTree(graph, planned(graph, gpus(1)))).folds()) < 8


def test_only_a_numbered_module_without_parts_is_called_by_its_op():
    graph = inception(blocks=1, branches=1, depth=40)
    graph.ops[-2].module = "1"
    for op in graph.ops[1:-2]:
        op.module = op.module.replace("mixed0", "0")
    modules = ModuleTree(graph, planned(graph, gpus(1)))
    folding = Folding(modules)
    folds = [Fold("module", (name,), modules.ops_in[name,]) for name in "01"]
    assert [box.detail.split(" · ")[0] for box in boxes_of(modules, folding, folds, ())] == [
        "81 ops",
        "linear",
    ]


def test_towers_on_their_own_stages_do_not_follow_each_other():
    graph = towers()
    plan = planned(graph, gpus(2), batch=4, stages=2, microbatches=1, placer="auto")
    assert plan.branched
    boxes = [placed.box for placed in model_figure(ReportInputs("towers", plan, graph), 1080).drawing.boxes]
    first, second = (next(box for box in boxes if box.title.startswith(f"tower{i}")) for i in (0, 1))
    assert first.sources == second.sources
    assert first.stage != second.stage


@pytest.mark.parametrize("graph", [inception(blocks=40, depth=3), inception(blocks=400, branches=2, depth=1)])
def test_a_large_model_without_repeats_still_fits(graph):
    plan = deep_plan().model_copy(update={"chunks": [Chunk(stage=0, start=0, stop=len(graph.ops))]})
    assert 8 < len(Folding(ModuleTree(graph, plan)).folds()) <= 72
