"""A sweep's results, with the efficiencies and the recommended sizes that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_count
from autostage.report.diagnosis import Diagnosis
from autostage.report.scaling.sweep import Setting, Sweep

FailureKind = Literal["memory", "no plan", "failed"]


@dataclass(frozen=True)
class PointResult:
    """The plan and speed at one setting of a sweep."""

    plan: Plan
    step_seconds: float
    """Includes the wait for data."""
    peak_flops_per_second: float | None
    """The peak of all its devices together."""
    memory_bytes: int
    """The peak memory of the fullest device."""
    diagnosis: Diagnosis
    oversubscribed: bool = False
    """There are more ranks than cores."""


@dataclass(frozen=True)
class PointFailure:
    """Why one setting of a sweep has no result."""

    kind: FailureKind
    message: str

    @property
    def label(self) -> str:
        return "does not fit" if self.kind == "memory" else self.kind


class VariantSizes(NamedTuple):
    """The size of one variant's model and data set."""

    parameters: int
    sample_bytes: int
    samples: int | None
    """None for an iterable data set."""


@dataclass
class Study:
    """A sweep over one job, with the results so far."""

    job: str
    mode: Literal["predicted", "measured"]
    hardware: str
    sweep: Sweep
    min_efficiency: float
    epoch_samples: list[int] = field(default_factory=list)
    """Data set sizes to give an epoch's time for, in place of the data set's own."""
    sizes: dict[int, VariantSizes] = field(default_factory=dict)
    points: dict[Setting, PointResult | PointFailure] = field(default_factory=dict)
    """The outcome of each setting that has been tried."""

    @property
    def title(self) -> str:
        return f"{self.job}: {'predicted for' if self.mode == 'predicted' else 'measured on'} {self.hardware}"

    @property
    def results(self) -> dict[Setting, PointResult]:
        return {setting: point for setting, point in self.points.items() if isinstance(point, PointResult)}

    @property
    def rule(self) -> str:
        return f"the fastest size with a strong scaling efficiency of at least {self.min_efficiency:.0%}"

    def result(self, setting: Setting) -> PointResult | None:
        point = self.points.get(setting)
        return point if isinstance(point, PointResult) else None

    def samples_per_second(self, setting: Setting) -> float | None:
        result = self.result(setting)
        return setting.batch / result.step_seconds if result else None

    def peak_flops_ratio(self, setting: Setting) -> float | None:
        result = self.result(setting)
        if not (result and result.plan.step_flops and (peak := result.peak_flops_per_second)):
            return None
        if self.mode == "measured" and result.plan.device_type == "cpu":
            # Each run times its own peak. Points compare only against one figure, and noise only lowers it.
            best = max((r.peak_flops_per_second or 0) / s.devices for s, r in self.results.items())
            peak = best * setting.devices
        return result.plan.step_flops / result.step_seconds / peak

    def data_set_sizes(self, variant: int) -> list[int]:
        own = self.sizes[variant].samples if variant in self.sizes else None
        return self.epoch_samples or ([own] if own else [])

    def epoch_seconds(self, setting: Setting, samples: int) -> float | None:
        rate = self.samples_per_second(setting)
        return samples / rate if rate else None

    def strong_efficiency(self, setting: Setting) -> float | None:
        return self._efficiency(setting, self.sweep.strong_series)

    def weak_efficiency(self, setting: Setting) -> float | None:
        return self._efficiency(setting, self.sweep.weak_series)

    def recommended(self, variant: int, batch: int) -> Setting | None:
        """Returns the fastest setting that is efficient enough. Those whose ranks share cores never count,
        since they do not show how the job scales."""
        worthwhile = {
            setting: result.step_seconds
            for setting in self.sweep.strong_series(variant, batch)
            if (result := self.result(setting))
            and not result.oversubscribed
            and round(self.strong_efficiency(setting) or 0, 2) >= self.min_efficiency  # as it is shown
        }
        return min(worthwhile, key=worthwhile.__getitem__, default=None)

    def is_recommended(self, setting: Setting) -> bool:
        return setting.batch in self.sweep.batches and setting == self.recommended(*setting[:2])

    def devices_in_words(self, setting: Setting) -> str:
        result = self.result(setting)
        return format_count(
            setting.devices, "GPU" if result and result.plan.device_type == "gpu" else "device"
        )

    def _efficiency(self, setting: Setting, series_of: Callable[[int, int], list[Setting]]) -> float | None:
        """Returns the throughput per device, relative to that on the fewest devices that ran in the
        series."""
        for batch in self.sweep.batches:
            rates = {
                member: rate / member.devices
                for member in series_of(setting.variant, batch)
                if (rate := self.samples_per_second(member))
            }
            if setting in rates:
                return rates[setting] / next(iter(rates.values()))
        return None
