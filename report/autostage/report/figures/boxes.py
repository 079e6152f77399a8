"""Gives each box of the model's drawing its title, detail and tooltip."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_count, format_seconds
from autostage.api.schedule.transfer_order import sources_of
from autostage.report.figures.folding import Fold, Folding
from autostage.report.figures.formatting import format_amount, format_share
from autostage.report.figures.modules import ModuleTree, Path


@dataclass(frozen=True)
class Box:
    """One box of the model's drawing, before it has a position."""

    title: str
    detail: str
    tooltip: str
    stage: int | None
    sources: frozenset[int]
    stacked: bool = False
    """It stands for several identical blocks."""


def boxes_of_chunks(plan: Plan) -> list[Box]:
    """Returns a box for each chunk, for a plan whose graph is not known."""
    chunks_on = Counter(chunk.stage for chunk in plan.chunks)
    boxes = []
    for index, (chunk, sources) in enumerate(zip(plan.chunks, sources_of(plan), strict=True)):
        layers, ops = plan.stages[chunk.stage].layers, format_count(chunk.stop - chunk.start, "op")
        title = layers if chunks_on[chunk.stage] == 1 else f"chunk {index}"
        tooltip = f"chunk {index}, {ops}\nstage {chunk.stage}: {layers}"
        if "seconds" in chunk.model_fields_set:
            ops += f" · {format_seconds(chunk.seconds.forward + chunk.seconds.backward)}"
        boxes.append(Box(title, ops, tooltip, chunk.stage, frozenset(source.chunk for source in sources)))
    return boxes


def boxes_of(modules: ModuleTree, folding: Folding, folds: list[Fold], root: Path) -> list[Box]:
    """Returns a box for each fold, named relative to the module `root`."""
    return [_box(modules, fold, root, folding.flops, last=fold is folds[-1]) for fold in folds]


def blocks_in(modules: ModuleTree, fold: Fold) -> Counter[Path]:
    """Counts the ops that each repeated block has in this fold."""
    depth = len(fold.path)
    blocks = (modules.path_of[op][: depth + 1] for op in fold.ops)
    return Counter(block for block in blocks if block[:depth] == fold.path and block in modules.copies)


def _box(modules: ModuleTree, fold: Fold, root: Path, all_flops: int, last: bool) -> Box:
    if not fold.ops:
        return Box("input", "", "what the block reads", None, frozenset())
    stage, flops = modules.stage_of[fold.ops[0]], sum(modules.flops[op] for op in fold.ops)
    share = format_share(flops / all_flops) if flops * 1000 > all_flops else ""
    first, final = _ends(modules, fold)
    title, context = _name(first, final, len(root))
    whole_name, count = " to ".join(dict.fromkeys(".".join(end) for end in (first, final))), 0.0
    is_part = False
    if fold.role == "input":
        title = whole_name = "batch"
    elif fold.role == "glue":
        title = _main_kind(modules, fold.ops, last)
        context = ".".join(_short(fold.path[len(root) :]))
        whole_name = f"{title} in {'.'.join(fold.path) or 'the model'}"
    elif fold.role == "repeats" and (count := _count(modules, fold)) >= 1.05:
        times = f"\N{MULTIPLICATION SIGN}{count:.1f}".removesuffix(".0")
        context = f"{context} {times}" if context[-1:].isdigit() else times
    elif is_part := first == final and len(fold.ops) < len(modules.ops_in[first]):
        whole_name = f"part of {whole_name}"
    if fold.role != "glue" and first == final and not context and first and first[-1].isdigit():
        is_leaf = not modules.children.get(first)
        context = _main_kind(modules, fold.ops, last) if is_leaf else format_count(len(fold.ops), "op")
    elif context.replace(".", "").isdigit():
        context = f"in {context}"
    figures = [f"stage {stage}", format_count(len(fold.ops), "op")]
    figures += [f"{format_amount(elements)} parameters"] if (elements := modules.elements(fold.ops)) else []
    figures += [f"{share} of the arithmetic"] * bool(share)
    detail = " · ".join(filter(None, [context, "part" * is_part, share]))
    tooltip = f"{whole_name}\n{', '.join(figures)}"
    return Box(title, detail, tooltip, stage, frozenset(fold.sources), stacked=count >= 1.05)


def _ends(modules: ModuleTree, fold: Fold) -> tuple[Path, Path]:
    """Returns the first and the last of the modules that the fold holds, whole or in part."""
    if fold.role == "repeats" and (blocks := list(blocks_in(modules, fold))):
        return blocks[0], blocks[-1]
    if fold.role in ("input", "glue", "repeats"):
        return fold.path, fold.path
    paths = [modules.path_of[op] for op in fold.ops]
    columns = zip(*paths, strict=False)
    depth = len(list(takewhile(lambda parts: len(set(parts)) == 1, columns)))
    if fold.role == "module":
        inner_module = paths[0][:depth]
        is_all_of_it = len(modules.ops_in[fold.path]) > len(fold.ops) == len(modules.ops_in[inner_module])
        return (inner_module, inner_module) if is_all_of_it else (fold.path, fold.path)
    inner = [path[: depth + 1] for path in paths if len(path) > depth] or paths
    return inner[0], inner[-1]


def _name(first: Path, final: Path, skipped: int) -> tuple[str, str]:
    """Returns the module's short name, and that of its parent."""
    first, final = first[skipped:] or first[-1:], final[skipped:] or final[-1:]
    name = _short(first)
    title = ".".join(name) or "model"
    if final != first:
        numbered = final[-1].isdigit() and first[-1].isdigit()
        title += f"\N{EN DASH}{final[-1]}" if numbered else f" … {final[-1]}"
    return title, ".".join(_short(first[: len(first) - len(name)]))


def _short(path: Path) -> Path:
    """Returns the path from its last part that is not a number, since a number alone says little."""
    words = [index for index, part in enumerate(path) if not part.isdigit()]
    return path[words[-1] :] if words else path


def _main_kind(modules: ModuleTree, ops: Sequence[int], last: bool) -> str:
    def weight(op: int) -> tuple[bool, int, int]:
        kind, inputs = modules.ops[op].kind, modules.ops[op].inputs
        is_loss = last and ("loss" in kind or "entropy" in kind)
        return is_loss, modules.flops[op], sum(modules.varies[i] for i in set(inputs))

    return modules.ops[max(reversed(ops), key=weight)].kind


def _count(modules: ModuleTree, fold: Fold) -> float:
    """Returns how many blocks the fold holds. One that a cut divides counts by its share of the FLOPs."""
    own, count = set(fold.ops), 0.0
    for block, held in blocks_in(modules, fold).items():
        ops = modules.ops_in[block]
        flops = sum(modules.flops[op] for op in ops)
        count += sum(modules.flops[op] for op in ops if op in own) / flops if flops else held / len(ops)
    return count
