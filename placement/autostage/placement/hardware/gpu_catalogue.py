"""The catalogue of GPUs: their data sheets, and how a product name finds one.

A new GPU is one line in `_TABLE`. docs/reference/gpu-catalogue.md gives the sources. The first GPU of a
new generation also goes in `_GENERATIONS` of `unknown_gpus.py`. One that some builds of torch have no kernels
for also goes in `_CAPABILITIES` of the operator's `nodes/hardware/drivers.py`.
"""

from collections.abc import Mapping
from functools import lru_cache

from autostage.api.hardware.gpus import product_words
from autostage.api.hardware.topology import DataSheet

# Usable GiB; fp32 and bf16 TFLOP/s; GB/s of memory; GB/s in one direction of PCIe and of all NVLinks on the
# usual board; and last, only where it is not the usual 25, GB/s of a single NVLink.
# A product matches the names whose words it all has. The longest of those wins, and then the first.
_TABLE: dict[str, tuple[float, ...]] = {
    "GB300": (277, 80, 2500, 8000, 64, 900, 50),
    "B300": (268, 75, 2250, 7700, 64, 900, 50),
    "B200": (179, 75, 2250, 7700, 64, 900, 50),
    "GB200": (185, 80, 2500, 8000, 64, 900, 50),
    "GH200 144G": (140, 67, 989, 4900, 64, 0),
    "GH200": (95, 67, 989, 4000, 64, 0),
    "H200 NVL": (140, 60, 835, 4800, 64, 0),
    "H200": (140, 67, 989, 4800, 64, 450),
    "H100 PCIE": (79, 51, 756, 2000, 64, 0),
    "H100 NVL": (93, 60, 835, 3900, 64, 0),
    "H100": (79, 67, 989, 3350, 64, 450),
    "H800 PCIE": (79, 51, 756, 2000, 64, 0),
    "H800": (79, 67, 989, 3350, 64, 200),
    "H20 3E": (139, 44, 148, 4800, 64, 450),
    "H20": (95, 44, 148, 4000, 64, 450),
    "A100 PCIE 80GB": (80, 19.5, 312, 1935, 32, 0),
    "A100 PCIE": (40, 19.5, 312, 1555, 32, 0),
    "A100 80GB": (80, 19.5, 312, 2039, 32, 300),
    "A100": (40, 19.5, 312, 1555, 32, 300),
    "A800 SXM4 80GB": (80, 19.5, 312, 2039, 32, 200),
    "A800 80GB": (80, 19.5, 312, 1935, 32, 0),
    "L40S": (45, 91.6, 362, 864, 32, 0),
    "L40": (45, 90.5, 181, 864, 32, 0),
    "L20": (45, 59.8, 119.5, 864, 32, 0),
    "L4": (22, 30.3, 121, 300, 32, 0),
    "A40": (45, 37.4, 150, 696, 32, 0, 14),
    "A30": (24, 10.3, 165, 933, 32, 0),
    "A10G": (22, 31.2, 70, 600, 32, 0),
    "A10": (22, 31.2, 125, 600, 32, 0),
    "RTX PRO 6000 MAX Q": (95, 110, 439, 1792, 64, 0),
    "RTX PRO 6000 WORKSTATION": (95, 126, 504, 1792, 64, 0),
    "RTX PRO 6000": (95, 120, 480, 1597, 64, 0),
    "RTX PRO 5000": (47, 65, 260, 1344, 64, 0),
    "RTX PRO 4500": (31, 54.9, 219, 896, 64, 0),
    "RTX 6000 ADA": (45, 91.1, 364, 960, 32, 0),
    "RTX A6000": (45, 38.7, 155, 768, 32, 0, 14),
    "RTX A5000": (22, 27.8, 111, 768, 32, 0),
    "RTX A4000": (15, 19.2, 77, 448, 32, 0),
    "RTX 5090": (31, 104.8, 209.5, 1792, 64, 0),
    "RTX 5080": (15, 56.3, 112.6, 960, 64, 0),
    "RTX 4090": (24, 82.6, 165, 1008, 32, 0),
    "RTX 4080": (16, 48.7, 97, 717, 32, 0),
    "RTX 3090": (24, 35.6, 71, 936, 32, 0, 14),
    "RTX 3080": (10, 29.8, 59.5, 760, 32, 0),
    "TITAN RTX": (24, 16.3, 16.3, 672, 16, 0),
    "RTX 2080 TI": (11, 14.2, 14.2, 616, 16, 0),
    "RTX 2080": (8, 10.6, 10.6, 448, 16, 0),
    # A V100 has six links, but its usual board gives any one neighbour two at most.
    "V100 SXM2 32GB": (32, 15.7, 15.7, 900, 16, 50),
    "V100 SXM2": (16, 15.7, 15.7, 900, 16, 50),
    "V100 32GB": (32, 14, 14, 900, 16, 0),
    "V100": (16, 14, 14, 900, 16, 0),
    "V100S": (32, 16.4, 16.4, 1134, 16, 0),
    "T4": (15, 8.1, 8.1, 300, 16, 0),
}
GPUS = {
    name: DataSheet.model_validate(dict(zip(DataSheet.model_fields, figures[:6], strict=True)))
    for name, figures in _TABLE.items()
}
_NAMES = tuple(GPUS)
_USUAL_NVLINK_RATE = 25
_NVLINK_RATES = {name: figures[6] for name, figures in _TABLE.items() if figures[6:]}


def sheet_of(product: str, overrides: Mapping[str, DataSheet]) -> DataSheet | None:
    if overrides and (name := _match(product, tuple(overrides))):
        return overrides[name]
    name = _built_in(product)
    return GPUS[name] if name else None


def nvlink_bytes_per_second(product: str, overrides: Mapping[str, DataSheet]) -> float:
    """One direction of one link, for a record that counts links and does not give their speed."""
    if sheet_of(product, overrides) is None:
        return min(_NVLINK_RATES.values()) * 1e9
    return _NVLINK_RATES.get(_built_in(product) or "", _USUAL_NVLINK_RATE) * 1e9


@lru_cache(maxsize=1024)
def _built_in(product: str) -> str | None:
    # A laptop's GPU shares its name with a much faster card.
    return None if "LAPTOP" in product_words(product) else _match(product, _NAMES)


@lru_cache(maxsize=1024)
def _match(product: str, names: tuple[str, ...]) -> str | None:
    words = product_words(product)
    matches = [name for name in names if set() < product_words(name) <= words]
    return max(matches, key=lambda name: len(product_words(name)), default=None)
