"""The error for a part of a script that Autostage cannot honour."""

from autostage.api.errors import UserError


def refused(what: str, remedy: str) -> UserError:
    return UserError(f"{what} is not supported; {remedy}", "InvalidEntrypoint")
