"""A study as tables for the terminal, one for each variant."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autostage.api.dims import ParallelDims
from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_bytes, format_count, format_seconds
from autostage.report.scaling.study import PointFailure, PointResult, Study
from autostage.report.scaling.sweep import Setting

_LOG_WIDTH = 200


def print_study(study: Study) -> None:
    """Prints the user's text as `Text`, so that brackets in it are never read as markup."""
    console = Console()
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    console.print(Text(study.title, style="bold"), soft_wrap=True)
    for variant in dict.fromkeys(setting.variant for setting in study.points):
        settings = [setting for setting in study.points if setting.variant == variant]
        console.print()
        console.print(Text(_heading(study, variant), style="bold"), soft_wrap=True)
        console.print(_table(study, settings))
        for line in (*_failures(study, settings), *_recommendations(study, variant)):
            console.print(Text(line), soft_wrap=True)
    console.print()
    for line in _legend(study):
        console.print(Text(line, style="dim"), soft_wrap=True)


def _heading(study: Study, variant: int) -> str:
    label = study.sweep.label(variant) or study.job
    if not (sizes := study.sizes.get(variant)):
        return label
    count = f"{sizes.samples:,}" if sizes.samples else "a stream of"
    data = f"{count} samples of {format_bytes(sizes.sample_bytes)}"
    return f"{label}: {_short(sizes.parameters)} parameters, {data}"


def _table(study: Study, settings: list[Setting]) -> Table:
    sizes = study.data_set_sizes(settings[0].variant)
    epochs = [f"Epoch of {_short(size)}" if study.epoch_samples else "Epoch" for size in sizes]
    weak = ["Weak"] * study.sweep.weak
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=0)
    headings = ["Devices", "Batch", "Plan", "Samples/s", *epochs, "Peak", "Strong", *weak, "Bottleneck"]
    for heading in headings:
        left = heading in ("Plan", "Bottleneck")
        table.add_column(f" {heading}", justify="left" if left else "right", overflow="fold")
    for setting in settings:
        point = study.points[setting]
        if isinstance(point, PointFailure):
            blanks = [""] * (len(headings) - 4)
            cells = [point.label, *blanks, "memory" if point.kind == "memory" else ""]
        else:
            cells = [
                _degrees(point.plan),
                _short(study.samples_per_second(setting) or 0),
                *(_duration(study.epoch_seconds(setting, size) or 0) for size in sizes),
                _percent(study.peak_flops_ratio(setting)),
                _percent(study.strong_efficiency(setting)),
                *(_percent(study.weak_efficiency(setting)) for _ in weak),
                point.diagnosis.cause,
            ]
        mark = "*" if isinstance(point, PointResult) and point.oversubscribed else ""
        cells = [f"{mark}{setting.devices}", str(setting.batch), *cells]
        table.add_row(
            *(f" {cell}" for cell in cells), style="bold" if study.is_recommended(setting) else None
        )
    return table


def _failures(study: Study, settings: list[Setting]) -> Iterator[str]:
    """Yields each cause once. Of the points that lack memory, only the largest is shown."""
    failed = {s: point for s in settings if isinstance(point := study.points[s], PointFailure)}
    short = [setting for setting, point in failed.items() if point.kind == "memory"]
    largest = max(short, key=lambda setting: setting.devices, default=None)
    where: dict[str, list[Setting]] = {}
    for setting, point in failed.items():
        if setting == largest or setting not in short:
            where.setdefault(point.message, []).append(setting)
    for message, (first, *others) in where.items():
        more = f", and {len(others)} more" if others else ""
        yield f"Batch {first.batch} on {format_count(first.devices, 'device')}{more}: {message}"


def _recommendations(study: Study, variant: int) -> Iterator[str]:
    for batch in study.sweep.batches:
        if (best := study.recommended(variant, batch)) and (result := study.result(best)):
            tried = [s for s in study.sweep.strong_series(variant, batch) if s in study.points]
            edge = ", the most that were tried" if best == tried[-1] else ""
            found = result.diagnosis
            why = "" if found.cause == "compute" else f" {found.finding} {found.advice}"
            yield f"Recommended for batch {batch}: {study.devices_in_words(best)}{edge}.{why}"


def _legend(study: Study) -> Iterator[str]:
    yield f"Plan is {' x '.join(ParallelDims._fields)}. Peak is the share of the devices' peak FLOP/s."
    yield f"Recommended is {study.rule}."
    if study.mode == "predicted":
        yield "All figures are predicted. They include the data set's speed, as timed on this machine."
    if any(result.oversubscribed for result in study.results.values()):
        yield "* More ranks than cores: this shows contention, not scaling, and is never recommended."


def _degrees(plan: Plan) -> str:
    return "x".join(map(str, plan.dims)) + " FSDP" * plan.sharded


def _percent(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.1%}" if ratio < 0.0995 else f"{ratio:.0%}"


def _short(number: float) -> str:
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= 0.9995 * unit:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"


def _duration(seconds: float) -> str:
    for name, unit in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.1f} s" if seconds >= 1 else format_seconds(seconds)
