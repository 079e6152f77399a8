"""Hides what looks like a credential, since more people can read a tracker than the job."""

import re
from typing import Any

HIDDEN = "(hidden)"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ANYWHERE = {"secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials"}
_SECRET_AT_END = {"token", "key", "apikey", "auth", "authorization", "cookie", "pwd"}
"""Only as a name's last word, so that `pad_token_id` and `num_key_value_heads` are shown."""
_IN_TEXT = re.compile(
    r"""(?<=://)[^/\s]+(?=@)        # a URL's user and password
      | (?<=\?)[\w.-]+=[^\s'"]*     # its query, which may be a signature
      | \bhf_[A-Za-z0-9]{30,}       # a token of the Hugging Face Hub""",
    re.VERBOSE,
)


def redacted(value: Any) -> Any:
    """Returns a copy of a JSON value without its secrets."""
    if isinstance(value, dict):
        return {key: HIDDEN if _is_secret(str(key), item) else redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    return _IN_TEXT.sub(HIDDEN, value) if isinstance(value, str) else value


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    words = [word.lower() for word in _WORD.findall(name)]
    return bool(_SECRET_ANYWHERE.intersection(words) or _SECRET_AT_END.intersection(words[-1:]))
