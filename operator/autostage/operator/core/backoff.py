"""The exponential back-off of everything that is tried again for a job."""

from datetime import timedelta

MAX_DELAY_SECONDS = 60


def retry_delay(tries: int) -> timedelta:
    """1 s after the first try, doubling."""
    return timedelta(seconds=min(2 ** min(tries - 1, 30), MAX_DELAY_SECONDS))
