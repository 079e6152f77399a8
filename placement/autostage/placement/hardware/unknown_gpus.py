"""Estimates the data sheet of a GPU that is not in the catalogue, from the nearest known one."""

from functools import lru_cache

from autostage.api.hardware.cuda_build import Version, parse_version
from autostage.api.hardware.gpus import product_words
from autostage.api.hardware.topology import DataSheet
from autostage.placement.hardware.gpu_catalogue import GPUS

# By compute capability: the modest cards of each generation, from the smallest memory up.
_GENERATIONS = {
    (0, 0): ("T4",),
    (7, 0): ("V100",),
    (7, 5): ("T4",),
    (8, 0): ("A30", "A100 PCIE", "A100 PCIE 80GB"),
    (8, 6): ("RTX A4000", "A10G", "A40"),
    (8, 9): ("L4", "L40"),
    (9, 0): ("H100 PCIE", "H200 NVL"),
    (10, 0): ("B200", "B300"),
    (12, 0): ("RTX 5080", "RTX PRO 4500", "RTX PRO 5000", "RTX PRO 6000"),
}
_FAMILIES = {"VOLTA": (7, 0), "TURING": (7, 5), "AMPERE": (8, 6), "ADA": (8, 9), "HOPPER": (9, 0)}
_NEWEST_FAMILIES = {"BLACKWELL", "RUBIN"}
_FIRST_WITH_GIB = {170: (10, 0), 85: (9, 0), 70: (8, 0), 40: (8, 6)}
"""The first generation that had so much memory, for a node that says nothing else."""
_DATA_CENTRE_GIB = 130
"""Only a generation's largest chip has more."""
_USABLE = 0.95


@lru_cache(maxsize=1024)
def estimate(
    product: str, family: str | None, capability: str | None, memory_bytes: int | None
) -> tuple[str, DataSheet]:
    """Returns the name of the GPU that it is costed as, and its estimated data sheet."""
    gib = memory_bytes / 2**30 if memory_bytes else None
    generation = _generation(product_words(f"{product} {family or ''}"), capability, gib or 0)
    names = _GENERATIONS[max(known for known in _GENERATIONS if known <= generation)]
    name = next((n for n in reversed(names) if _USABLE * GPUS[n].memory_gib <= (gib or 0)), names[0])
    sheet = GPUS[name]
    if gib is None or name == "T4" or gib >= _USABLE * sheet.memory_gib:
        return f"the {name}", sheet
    part = gib / sheet.memory_gib  # A smaller card of a generation has fewer cores too.
    rates = ("fp32_teraflops", "bf16_teraflops", "memory_gigabytes_per_second")
    smaller = sheet.model_copy(update={rate: getattr(sheet, rate) * part for rate in rates})
    return f"{part:.0%} of the {name}", smaller


def _generation(words: set[str], capability: str | None, gib: float) -> Version:
    newest = (10, 0) if gib > _DATA_CENTRE_GIB else (12, 0)
    named = next((version for family, version in _FAMILIES.items() if family in words), None)
    if version := parse_version(capability):
        if version[0] > max(_GENERATIONS)[0]:
            return newest
        lacks_minor = "." not in (capability or "")
        return named if lacks_minor and named and named[0] == version[0] else version
    if words & _NEWEST_FAMILIES:
        return newest
    return named or next((version for least, version in _FIRST_WITH_GIB.items() if gib >= least), (0, 0))
