"""The one exception that is shown to users without a traceback."""


class UserError(Exception):
    """An error that the user can put right. The message gives the cause and the remedy.

    `reason` is the CamelCase word for conditions and Events. `details` is text for the log alone, such as the
    user's own stack frames.
    """

    def __init__(self, message: str, reason: str = "InvalidJob", details: str = "") -> None:
        super().__init__(message, reason, details)
        self.message = message
        self.reason = reason
        self.details = details

    def __str__(self) -> str:
        return self.message
