"""Makes a tenant's text safe to print."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The controls other than tab and newline, and the marks that reorder or break a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drops colours, and spells out any other control character, as in `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))
