"""Writes a study as CSV, with a row for each point and data set size."""

import csv
from pathlib import Path

from autostage.api.dims import ParallelDims
from autostage.report.scaling.study import PointFailure, Study
from autostage.report.scaling.sweep import Setting, format_value

_COLUMNS = (
    *("parameters", "sample_bytes", "samples", "global_batch_size", "devices", "status"),
    *ParallelDims._fields,
    *("sharded", "microbatches", "schedule", "recompute"),
    *("step_seconds", "samples_per_second", "epoch_seconds", "peak_flops_ratio", "memory_bytes"),
    *("strong_efficiency", "weak_efficiency", "bottleneck"),
    *("compute_share", "links_share", "idle_stages_share", "memory_share", "input_share"),
    *("oversubscribed", "recommended", "remark"),
)


def write_csv(study: Study, path: Path) -> None:
    params = [f"params.{name}" for name in study.sweep.variants[0]]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["mode", *params, *_COLUMNS], extrasaction="ignore")
        writer.writeheader()
        for setting in study.points:
            values = map(format_value, study.sweep.variants[setting.variant].values())
            row = dict(zip(params, values, strict=True)) | _figures(study, setting)
            epochs = [
                {"samples": samples, "epoch_seconds": study.epoch_seconds(setting, samples)}
                for samples in study.data_set_sizes(setting.variant)
            ]
            writer.writerows({k: _cell(v) for k, v in (row | epoch).items()} for epoch in epochs or [{}])


def _figures(study: Study, setting: Setting) -> dict[str, object]:
    point = study.points[setting]
    row: dict[str, object] = {
        "mode": study.mode,
        "global_batch_size": setting.batch,
        "devices": setting.devices,
        "recommended": study.is_recommended(setting),
    }
    if sizes := study.sizes.get(setting.variant):
        row |= sizes._asdict()
    if isinstance(point, PointFailure):
        cause = "memory" if point.kind == "memory" else None
        return row | {"status": point.kind, "bottleneck": cause, "remark": point.message}
    plan, diagnosis = point.plan, point.diagnosis
    return row | {
        "status": "ok",
        **plan.dims._asdict(),
        "sharded": plan.sharded,
        "microbatches": plan.microbatches,
        "schedule": plan.schedule if len(plan.stages) > 1 else None,
        "recompute": any(stage.recompute for stage in plan.stages),
        "step_seconds": point.step_seconds,
        "samples_per_second": study.samples_per_second(setting),
        "peak_flops_ratio": study.peak_flops_ratio(setting),
        "memory_bytes": point.memory_bytes,
        "strong_efficiency": study.strong_efficiency(setting),
        "weak_efficiency": study.weak_efficiency(setting),
        "bottleneck": diagnosis.cause,
        **{column: 0 for column in _COLUMNS if column.endswith("_share")},
        **{f"{cause.replace(' ', '_')}_share": share for cause, share in diagnosis.shares.items()},
        "oversubscribed": point.oversubscribed,
        "remark": diagnosis.finding,
    }


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return format_value(value)
    return f"{value:.6g}" if isinstance(value, float) else value
