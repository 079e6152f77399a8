"""What is in force while an entrypoint builds a Lightning `Trainer`, in a process that may have no GPU."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from autostage.runtime.adapters.lit.arguments import ARGUMENTS, on_host

SEED_VARIABLE = "PL_GLOBAL_SEED"
"""Where `seed_everything` leaves its seed."""


@contextmanager
def preparing() -> Iterator[None]:
    with ExitStack() as stack:
        for package, module in (("lightning", "lightning.pytorch"), ("pytorch_lightning",) * 2):
            if find_spec(package):
                kind = importlib.import_module(module).Trainer
                stack.enter_context(patch.object(kind, "__init__", _recording(kind.__init__)))
        yield
    os.environ.pop(SEED_VARIABLE, None)


def _recording(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_on_host(trainer: Any, **arguments: Any) -> None:
        initialize(trainer, **on_host(arguments))
        vars(trainer)[ARGUMENTS] = arguments

    return initialize_on_host
