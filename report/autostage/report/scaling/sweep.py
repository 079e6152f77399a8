"""The points that a study visits, and the series that they form."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from autostage.api.encoding.units import format_count


class Setting(NamedTuple):
    variant: int
    """Index into `Sweep.variants`."""
    batch: int
    devices: int


@dataclass(frozen=True)
class Sweep:
    variants: list[dict[str, Any]]
    """The swept params of each model and data set. All have the same keys."""
    batches: list[int]
    devices: list[int]
    """In rising order."""
    weak: bool = True

    def strong_series(self, variant: int, batch: int) -> list[Setting]:
        return [Setting(variant, batch, devices) for devices in self.devices]

    def weak_series(self, variant: int, batch: int) -> list[Setting]:
        """`batch` is that of the fewest devices, and grows with them."""
        fewest = self.devices[0]
        counts = [count for count in self.devices if self.weak and batch * count % fewest == 0]
        return [Setting(variant, batch * count // fewest, count) for count in counts]

    @property
    def series_keys(self) -> list[tuple[int, int]]:
        """The (variant, batch) of each pair of series."""
        return [(variant, batch) for variant in range(len(self.variants)) for batch in self.batches]

    @property
    def settings(self) -> list[Setting]:
        """Each once, a variant's together."""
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
