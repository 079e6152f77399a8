"""The model's graph coloured by stage, and the inside of each block that repeats."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from autostage.report.figures.boxes import blocks_in, boxes_of, boxes_of_chunks
from autostage.report.figures.flow import Drawing, draw
from autostage.report.figures.folding import Fold, Folding
from autostage.report.figures.modules import ModuleTree, Path
from autostage.report.inputs import ReportInputs

_MOST_BLOCKS, _FEWEST_BOXES = 4, 4


class RepeatedBlock(NamedTuple):
    """The drawing of one block that the model has several copies of."""

    name: str
    copies: int
    drawing: Drawing


class ModelFigure(NamedTuple):
    """The page's section on the model."""

    drawing: Drawing
    blocks: list[RepeatedBlock]


def model_figure(inputs: ReportInputs, width: float) -> ModelFigure:
    if inputs.graph is None:
        return ModelFigure(draw(boxes_of_chunks(inputs.plan), width), [])
    modules = ModuleTree(inputs.graph, inputs.plan)
    folding = Folding(modules)
    folds = folding.folds()
    whole = draw(boxes_of(modules, folding, folds, ()), width, from_batch=folds[0].role == "input")
    return ModelFigure(whole, list(_blocks(modules, folds, width)))


def _blocks(modules: ModuleTree, folds: list[Fold], width: float) -> Iterator[RepeatedBlock]:
    """Draws one block of each of the largest kinds, preferring one that a cut divides."""
    folded = [block for fold in folds if fold.role == "repeats" for block in blocks_in(modules, fold)]
    kinds = list(dict.fromkeys(modules.copies[block][0] for block in folded if modules.copies[block][1:]))

    def flops(kind: Path) -> int:
        return len(modules.copies[kind]) * sum(modules.flops[op] for op in modules.ops_in[kind])

    def ops_beyond_a_cut(block: Path) -> int:
        stages = Counter(modules.stage_of[op] for op in modules.ops_in[block])
        return stages.total() - max(stages.values())

    for kind in sorted(sorted(kinds, key=flops, reverse=True)[:_MOST_BLOCKS], key=kinds.index):
        block = max(modules.copies[kind], key=ops_beyond_a_cut)
        folding = Folding(modules, block)
        if len(inside := folding.folds()) >= _FEWEST_BOXES:
            drawing = draw(boxes_of(modules, folding, inside, block), width)
            yield RepeatedBlock(".".join(block), len(modules.copies[kind]), drawing)
