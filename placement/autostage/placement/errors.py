"""`DoesNotFit`, which distinguishes a job that should wait from one that can never run."""

from autostage.api.errors import UserError


class DoesNotFit(UserError):
    """The job is valid but does not fit the free devices. Other devices could run it."""

    def __init__(self, message: str, reason: str = "DoesNotFit", details: str = "") -> None:
        super().__init__(message, reason, details)
