"""Formats numbers and names for the page."""

from rich.cells import cell_len, set_cell_size


def format_amount(count: float) -> str:
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= 0.99995 * unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:.0f}"


def format_share(share: float) -> str:
    return f"{share:.1%}" if 0.0005 <= share < 0.0095 else f"{share:.0%}"


def format_rate(bytes_per_second: float) -> str:
    gigabytes = bytes_per_second / 1e9
    return f"{gigabytes:.0f} GB/s" if gigabytes >= 9.95 else f"{gigabytes:.2g} GB/s"


def shortened(text: str, cells: int) -> str:
    """Cuts the middle out of a text that is too wide, since names differ most at their ends."""
    if cell_len(text) <= cells:
        return text
    head = cells // 2
    return f"{set_cell_size(text, head)}…{set_cell_size(text[::-1], cells - head - 1)[::-1]}"
