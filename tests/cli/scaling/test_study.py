"""Sweeps, efficiencies and recommendations, against laws that can be worked out by hand."""

import pytest

from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.cli.scaling import axes
from autostage.cli.scaling.hardware import default_device_counts
from autostage.report.scaling.study import PointFailure, PointResult, Study
from autostage.report.scaling.sweep import Setting, Sweep
from tests.operator.fixtures import spec_of


def amdahl(min_efficiency=0.7, fewest_that_fit=1, cores=16):
    """A step takes 10 s, and 1 s for each sample of a device."""
    study = Study("job", "predicted", "", Sweep([{}], [80], [1, 2, 4, 8, 16]), min_efficiency)
    for setting in study.sweep.settings:
        result = PointResult(
            None, 10 + setting.batch / setting.devices, None, 0, None, setting.devices > cores
        )
        study.points[setting] = result if setting.devices >= fewest_that_fit else PointFailure("memory", "")
    return study


def test_strong_scaling_follows_amdahl_and_weak_scaling_gustafson():
    study = amdahl()
    strong = [study.strong_efficiency(Setting(0, 80, n)) for n in (1, 2, 4, 8)]
    assert strong == pytest.approx([1, 90 / 100, 90 / 120, 90 / 160])
    assert [study.weak_efficiency(Setting(0, 80 * n, n)) for n in (1, 2, 16)] == pytest.approx([1, 1, 1])
    assert study.weak_efficiency(Setting(0, 80, 4)) is study.strong_efficiency(Setting(0, 320, 4)) is None
    assert study.epoch_seconds(Setting(0, 80, 4), 8000) == pytest.approx(100 * 30)


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({}, 4),
        ({"min_efficiency": 0.9}, 2),
        ({"min_efficiency": 0}, 16),
        ({"fewest_that_fit": 4}, 8),  # 120 / 160 of the efficiency on 4
        ({"cores": 2}, 2),
    ],
)
def test_the_recommended_size_is_the_fastest_efficient_one(changes, devices):
    assert amdahl(**changes).recommended(0, 80).devices == devices


def test_a_larger_size_that_is_slower_is_not_recommended():
    study = amdahl(min_efficiency=0)
    study.points[Setting(0, 80, 16)] = PointResult(None, 25, None, 0, None)
    assert study.recommended(0, 80).devices == 8


def test_measured_points_on_cpus_share_the_best_peak():
    plan = Plan.model_construct(device_type="cpu", step_flops=100)
    study = Study("job", "measured", "", Sweep([{}], [8], [1, 2]), 0.7)
    study.points[Setting(0, 8, 1)] = PointResult(plan, 2, 60, 0, None)
    study.points[Setting(0, 8, 2)] = PointResult(plan, 1, 200, 0, None)
    assert list(map(study.peak_flops_ratio, study.points)) == [0.5, 0.5]


def test_a_point_of_several_series_is_visited_once():
    visited = [setting[1:] for setting in Sweep([{}], [3, 6], [2, 3, 4]).settings]
    assert visited == [(3, 2), (3, 3), (3, 4), (6, 4), (6, 2), (6, 3), (9, 3), (12, 4)]


@pytest.mark.parametrize(
    ("pins", "free", "counts"),
    [
        ({}, 12, [1, 2, 4, 8, 12]),
        ({"stages": 3}, 16, [3, 6, 12, 15]),
        ({"stages": 2}, 0, [2]),
        ({"stages": 2, "replicas": 2, "tensor": 1}, 16, [4]),
    ],
)
def test_device_counts_double_within_the_pins(pins, free, counts):
    assert default_device_counts(spec_of(parallelism=pins), free) == counts


def test_values_are_read_as_in_a_manifest():
    values = [variant["x"] for variant in axes.variants(["x=3e-4, 1e3, true, gelu, '7', 'a,b', [1, 2]"])]
    assert repr(values) == repr([0.0003, 1000, True, "gelu", "7", "a,b", [1, 2]])
    assert axes.counts("--samples", "1e6,8,8", 10**9) == [8, 10**6]


def test_params_are_crossed_unless_they_are_named_together():
    variants = axes.variants(["a,b=[1,2],[3,4]", "c=5,6"])
    assert [tuple(variant.values()) for variant in variants] == [(1, 2, 5), (1, 2, 6), (3, 4, 5), (3, 4, 6)]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        (["layers"], "NAME=VALUES"),
        (["layers="], "has no values"),
        (["layers=1,,2"], "cannot be read"),
        (["width=512,1,024"], "write 1,024 without one"),
        (["layers=1", "layers=2"], "given twice"),
        (["a,b=1,2"], "lists of 2 values"),
        ([f"{name}=1,2,3,4" for name in "abcdefghijklmnop"], "over the limit"),
    ],
)
def test_a_mistaken_param_is_refused(params, words):
    with pytest.raises(UserError, match=words):
        axes.variants(params)
