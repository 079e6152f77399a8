"""Tells the user's stack frames from ours, so that an error names their line and not our traceback."""

import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from autostage.api.errors import UserError
from autostage.runtime.user_code.library_errors import diagnose, library_text

_RUNTIME = str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TORCH = str(Path(getattr(find_spec("torch"), "origin", "")).parent) + "/"


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_user_file(filename: str) -> bool:
    """Whether the file is the user's code or a model library that it calls, rather than torch's or ours."""
    if filename.startswith((_RUNTIME, _TORCH, "<")) or "/sympy/" in filename:
        return False
    return is_installed(filename) or not filename.startswith(_STANDARD_LIBRARY)


def user_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """` at train.py:12 (source)` for the innermost of the user's frames, or nothing."""
    user_frames = [frame for frame in frames if is_user_file(frame.filename)]
    written = [frame for frame in user_frames if not is_installed(frame.filename)]
    if not user_frames:
        return ""
    frame = (written or user_frames)[-1]
    return f" at {Path(frame.filename).name}:{frame.lineno} (`{(frame.line or '').strip()[:120]}`)"


def current_user_line() -> str:
    return user_line(traceback.extract_stack())


def summary(error: BaseException) -> str:
    """The exception's type and the start of its text, on one line."""
    text = library_text(str(error)) or " ".join(str(error).strip().split("\n\n")[0].split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def as_user_error(error: BaseException, doing: str) -> UserError:
    """Turns an error in the user's code into a `UserError` that names their line.

    A GPU or a link can fail under any line of theirs, and is then not called their mistake.
    """
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if is_user_file(frame.filename)]
    return diagnose(error, user_line(frames)) or UserError(
        f"{doing} failed{user_line(frames)}: {summary(error)}",
        "UserCodeError",
        details="".join(traceback.format_list(user_frames)),
    )


@contextmanager
def blame_user(doing: str) -> Iterator[None]:
    """Wraps a call into the user's code, and turns its errors into `UserError`s. `doing` names the call."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise as_user_error(error, doing) from error
