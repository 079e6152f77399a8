"""The entry point of `autostage` and of `python -m autostage.cli`."""

import sys


def main() -> None:
    """Runs the command, or says what is missing in an image that has only its own role's libraries."""
    try:
        from autostage.cli import main as command

        command.main()  # Commands import their heavy libraries late.
    except ModuleNotFoundError as error:
        if (error.name or "autostage").startswith("autostage"):
            raise
        sys.exit(
            f"error: this command needs {error.name}, which is not installed; the images leave out "
            "the command's libraries, and `pip install` of Autostage's checkout or wheel adds them"
        )


if __name__ == "__main__":
    main()
