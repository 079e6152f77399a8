"""The settings that a scaling study tries, and the series that they form."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from autostage.api.encoding.units import format_count


class Setting(NamedTuple):
    """One point of a sweep: a variant of the job, a global batch size and a number of devices."""

    variant: int
    """Index into `Sweep.variants`."""
    batch: int
    devices: int


@dataclass(frozen=True)
class Sweep:
    """All combinations of variants, batch sizes and device counts that a study tries."""

    variants: list[dict[str, Any]]
    """The swept params of each model and data set. All have the same keys."""
    batches: list[int]
    devices: list[int]
    """In rising order."""
    weak: bool = True

    def strong_series(self, variant: int, batch: int) -> list[Setting]:
        """Returns the settings that keep `batch` fixed as devices are added."""
        return [Setting(variant, batch, devices) for devices in self.devices]

    def weak_series(self, variant: int, batch: int) -> list[Setting]:
        """Returns the settings whose batch grows with the devices, from `batch` on the fewest."""
        fewest = self.devices[0]
        counts = [count for count in self.devices if self.weak and batch * count % fewest == 0]
        return [Setting(variant, batch * count // fewest, count) for count in counts]

    @property
    def series_keys(self) -> list[tuple[int, int]]:
        """Each (variant, batch) that has a strong and a weak series."""
        return [(variant, batch) for variant in range(len(self.variants)) for batch in self.batches]

    @property
    def settings(self) -> list[Setting]:
        """Every setting once, grouped by variant."""
        series = (self.strong_series(*key) + self.weak_series(*key) for key in self.series_keys)
        return list(dict.fromkeys(setting for settings in series for setting in settings))

    def label(self, variant: int, *more: str) -> str:
        params = (f"{name}={format_value(value)}" for name, value in self.variants[variant].items())
        return ", ".join([*params, *more])

    def describe(self, setting: Setting) -> str:
        return self.label(
            setting.variant, f"batch {setting.batch} on {format_count(setting.devices, 'device')}"
        )


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
