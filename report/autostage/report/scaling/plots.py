"""Draws a study as three pictures. They are made without pyplot, so they need no display."""

import math
import textwrap
from collections.abc import Callable
from itertools import cycle, product
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from autostage.report.diagnosis import Cause
from autostage.report.scaling.study import PointFailure, Study
from autostage.report.scaling.sweep import Setting

_CAUSE_COLOURS: dict[Cause, str] = {
    "compute": "#009e73",
    "links": "#0072b2",
    "idle stages": "#bbbbbb",
    "memory": "#cc79a7",
    "input": "#e69f00",
}
_SHARED_CORES = "\N{DAGGER} more ranks than cores"
_STAR = {"marker": "*", "markersize": 17, "markeredgecolor": "black", "linestyle": ""}
_LABEL_LENGTH = 60
_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def write_plots(study: Study, folder: Path) -> list[Path]:
    """Returns the files that it wrote. A study without results has none, and removes an earlier study's."""
    drawings = {"scaling.png": _curves, "peak.png": _peak_grid, "bottlenecks.png": _step_shares}
    if not study.results:
        for name in drawings:
            (folder / name).unlink(missing_ok=True)
        return []
    # A $ in a param is text.
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        for name, draw in drawings.items():
            figure = Figure(layout="constrained")
            draw(study, figure)
            lines = textwrap.wrap(study.title, int(figure.get_figwidth() * 9))
            if any(result.oversubscribed for result in study.results.values()):
                lines.append(_SHARED_CORES)
            figure.suptitle("\n".join(lines), fontweight="bold")
            figure.savefig(folder / name, dpi=110)
    return [folder / name for name in drawings]


def _label(study: Study, variant: int, batch: int) -> str:
    return textwrap.fill(study.sweep.label(variant, f"batch\N{NO-BREAK SPACE}{batch}"), _LABEL_LENGTH)


def _mark(study: Study, setting: Setting) -> str:
    result = study.result(setting)
    return "\N{DAGGER}" if result and result.oversubscribed else ""


def _visited(study: Study) -> list[tuple[int, int]]:
    return [key for key in study.sweep.series_keys if study.sweep.strong_series(*key)[0] in study.points]


def _curves(study: Study, figure: Figure) -> None:
    sweep, keys = study.sweep, _visited(study)
    figure.set_size_inches(11, 7.5 + 0.12 * len(keys))
    throughput, duration, strong, weak = figure.subplots(2, 2).flat
    duration_title, unit, durations = _durations(study)
    styles = cycle(product("osD^v", matplotlib.color_sequences["tab10"]))
    handles = []
    for key, (marker, colour) in zip(keys, styles, strict=False):
        ran = any(map(study.result, sweep.strong_series(*key) + sweep.weak_series(*key)))
        label = _label(study, *key) + ("" if ran else " (cannot run)")
        line = Line2D([], [], color=colour, marker=marker, label=label)
        handles.append(line)
        fixed, best = sweep.strong_series(*key), study.recommended(*key)
        _curve(throughput, fixed, study.samples_per_second, line, best)
        _curve(duration, fixed, durations.get, line, best)
        _curve(strong, fixed, study.strong_efficiency, line, best)
        _curve(weak, sweep.weak_series(*key), study.weak_efficiency, line, None)
    handles.append(Line2D([], [], color="white", label="recommended size", **_STAR))  # type: ignore[arg-type]
    handles.append(
        strong.axhline(study.min_efficiency, color="grey", ls="--", label="least efficiency wanted")
    )
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)

    throughput.set(title="Throughput at a fixed batch", ylabel="samples per second")
    duration.set(title=duration_title, ylabel=unit)
    for axes in (throughput, duration):
        _logarithmic(axes)
    for axes, title in (
        (strong, "Strong scaling: a fixed batch"),
        (weak, "Weak scaling: the batch grows too"),
    ):
        axes.set(title=title, ylabel="efficiency", ylim=(0, max(1.1, axes.get_ylim()[1])))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    shared = {setting.devices: _mark(study, setting) for setting in study.results}
    for axes in (throughput, duration, strong, weak):
        axes.set_xscale("log", base=2)
        axes.set_xticks(sweep.devices, [f"{count}{shared.get(count, '')}" for count in sweep.devices])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="devices", xlim=(sweep.devices[0] / 1.2, sweep.devices[-1] * 1.2))
        axes.grid(alpha=0.3)
    weak.set_visible(sweep.weak)


def _durations(study: Study) -> tuple[str, str, dict[Setting, float]]:
    """Returns the panel's title and unit, and each point's time in that unit."""
    title, seconds = "Time for a step", {s: result.step_seconds for s, result in study.results.items()}
    if all(study.data_set_sizes(setting.variant) for setting in seconds):
        of_size = f" of {max(study.epoch_samples):,} samples" if study.epoch_samples else ""
        title = f"Time for an epoch{of_size}"
        seconds = {s: study.epoch_seconds(s, max(study.data_set_sizes(s.variant))) or 0 for s in seconds}
    typical = median(seconds.values())
    unit = next((name for name, size in _TIME_UNITS.items() if typical >= 2 * size), "seconds")
    return title, unit, {setting: value / _TIME_UNITS[unit] for setting, value in seconds.items()}


def _curve(
    axes: Axes,
    series: list[Setting],
    figure_of: Callable[[Setting], float | None],
    like: Line2D,
    best: Setting | None,
) -> None:
    values = {setting.devices: value for setting in series if (value := figure_of(setting))}
    axes.plot(list(values), list(values.values()), color=like.get_color(), marker=like.get_marker())
    if best:
        axes.plot(best.devices, values[best.devices], color=like.get_color(), zorder=3, **_STAR)  # type: ignore[arg-type]


def _logarithmic(axes: Axes) -> None:
    """Makes the y axis logarithmic, with plain numbers and enough ticks even for a short range."""
    low, high = axes.dataLim.intervaly
    axes.set(yscale="log", ylim=(low / 1.6, high * 1.6))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    large = EngFormatter(sep="")
    axes.yaxis.set_major_formatter(lambda value, _: large(value) if value >= 1000 else f"{value:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def _peak_grid(study: Study, figure: Figure) -> None:
    keys, counts = _visited(study), study.sweep.devices
    labels = [_label(study, *key) for key in keys]
    figure.set_size_inches(max(_inches(labels) + 1.5 + 1.1 * len(counts), 7), 2 + 0.6 * len(keys))
    axes, grid = figure.subplots(), [[math.nan] * len(counts) for _ in keys]
    for row, key in enumerate(keys):
        for column, setting in enumerate(study.sweep.strong_series(*key)):
            point, text, ratio = study.points.get(setting), "", None
            if isinstance(point, PointFailure):
                text = point.label
            elif point:
                ratio = study.peak_flops_ratio(setting)
                share = "" if ratio is None else f"{ratio:.1%}"
                text = f"{share}{_mark(study, setting)}\n{point.diagnosis.cause}"
            grid[row][column] = math.nan if ratio is None else ratio
            colour = "white" if (ratio or 0) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour)
    image = axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, format=PercentFormatter(1))
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.set_yticks(range(len(keys)), labels)
    axes.set(title="Share of peak FLOP/s, and the bottleneck", xlabel="devices")


def _step_shares(study: Study, figure: Figure) -> None:
    rows = {setting: position + 0.7 * setting.variant for position, setting in enumerate(study.points)}
    labels = [(study.sweep.describe(s) + _mark(study, s))[-2 * _LABEL_LENGTH :] for s in rows]
    figure.set_size_inches(_inches(labels) + 6, 2 + 0.22 * max(rows.values()))
    axes, results = figure.subplots(), study.results
    done = [0.0] * len(results)
    for cause, colour in _CAUSE_COLOURS.items():
        shares = [result.diagnosis.shares.get(cause, 0) for result in results.values()]
        axes.barh([rows[setting] for setting in results], shares, left=done, color=colour, label=cause)
        done = [before + share for before, share in zip(done, shares, strict=True)]
    for setting, point in study.points.items():
        if isinstance(point, PointFailure):
            axes.text(0.01, rows[setting], point.label, va="center", style="italic")
    axes.set_yticks(list(rows.values()), labels, fontsize=9)
    axes.set(title="Where a step's time goes", xlim=(0, 1), ylim=(max(rows.values()) + 0.7, -0.7))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=len(_CAUSE_COLOURS), frameon=False)


def _inches(labels: list[str]) -> float:
    return 0.08 * max(len(line) for label in labels for line in label.splitlines())
