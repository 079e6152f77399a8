"""Parses Kubernetes resource quantities, such as `500m`, `2Gi` and `1e3`."""

import math
import re
from decimal import Decimal
from functools import lru_cache

_SUFFIXES = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate([*"num", "", *"kMGTPE"], start=-3)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]?))", re.ASCII)


def parse_quantity(value: object) -> float:
    """Returns the amount in cores, bytes or devices. Raises `ValueError` if it is not a quantity."""
    amount = _parse(str(value)) if isinstance(value, str | int | float) else math.nan
    if not math.isfinite(amount):
        raise ValueError(f"{value!r:.60} is not a Kubernetes quantity, such as 2, 500m or 4Gi")
    return amount


@lru_cache(maxsize=4096)
def _parse(text: str) -> float:
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        return math.nan
    number, exponent, suffix = match.groups()
    return float(Decimal(number) * (Decimal(10) ** int(exponent) if exponent else _SUFFIXES[suffix]))
