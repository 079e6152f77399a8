"""The GPUs of tests marked `gpu`: real ones if there are any, else the stand-in.

pytest's own process never has them, so that they change nothing for other tests. Its children do.
"""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import pytest

from autostage.api.resources.job import JobSpec
from autostage.runtime import local
from tests.stand_in import events, launch
from tests.stand_in.build import NoStandIn as NoStandIn

PRELOAD = ["tests.runtime.preloaded"]
_ROOT = Path(__file__).parents[1]


@functools.cache
def are_real() -> bool:
    import torch

    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def count() -> int:
    import torch

    return torch.cuda.device_count() if are_real() else launch.GPUS


def need(devices: int) -> None:
    if devices > count():
        pytest.skip(f"needs {devices} GPUs")


class StandIn:
    """Has a fork server of its own, which the first child starts."""

    def __init__(self, log: Path) -> None:
        log.touch()
        self.driver = launch.environment()
        """For a node of the sandbox."""
        self._environment = self.driver | {events.LOG_VARIABLE: str(log)}
        self._server = vars(forkserver.ForkServer())

    @contextlib.contextmanager
    def for_children(self) -> Iterator[None]:
        # multiprocessing has one server object, to which its functions are bound.
        with (
            patch.dict(os.environ, self._environment),
            patch.dict(vars(forkserver._forkserver), self._server),
        ):
            try:
                yield
            finally:
                self._server = dict(vars(forkserver._forkserver))


@contextlib.contextmanager
def recording() -> Iterator[events.Events | None]:
    """Once the block has ended, holds the events of all processes during it. Only the stand-in has any."""
    if events.LOG_VARIABLE not in os.environ:
        yield None
        return
    with Path(os.environ[events.LOG_VARIABLE]).open() as log:
        log.seek(0, os.SEEK_END)
        yield (recorded := events.Events())
        recorded += events.Events.parse(log)


def in_process(test: Callable) -> Callable:
    """Marks a test `gpu`, and runs its body through `call`. Its fixtures and parameters must pickle."""

    @functools.wraps(test)
    def outside(**arguments):
        call(test, **arguments)

    return pytest.mark.gpu(outside)


def call(function: Callable, *arguments, **options):
    """Runs a module's function in a fresh process that has the GPUs. Return no tensor that is on one."""
    return _in_children([(_name(function), arguments, options, None)])[0]


def call_on_ranks(ranks: int, function: Callable, *arguments) -> list:
    """Like `call`, on ranks that each have their own GPU and have joined over NCCL."""
    need(ranks)
    with tempfile.TemporaryDirectory() as folder:
        places = [(rank, ranks, f"file://{folder}/store") for rank in range(ranks)]
        return _in_children([(_name(function), arguments, {}, place) for place in places])


def _name(function: Callable) -> tuple[str, str]:
    """pickle would refuse a test, whose name is its wrapper's, and pytest has its own names for modules."""
    path = Path(inspect.getfile(function)).relative_to(_ROOT)
    return ".".join(path.with_suffix("").parts), function.__name__


def _in_children(tasks: list[tuple]) -> list:
    with contextlib.chdir(_ROOT):  # The server finds its modules through its working directory.
        local.start(JobSpec(entrypoint="unused:unused", training={"steps": 1, "globalBatchSize": 1}), PRELOAD)
    context, children, results = multiprocessing.get_context("forkserver"), {}, {}
    try:
        for task in tasks:
            ours, theirs = context.Pipe()
            children[ours] = context.Process(target=_child, args=(theirs, pickle.dumps(task)))
            children[ours].start()
            theirs.close()
        while waiting := children.keys() - results.keys():
            for pipe in wait(waiting):
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                if failure:
                    raise failure
    except EOFError:
        children[pipe].join()
        pytest.fail(f"the process ended with code {children[pipe].exitcode}")
    finally:
        for child in children.values():
            child.kill()
            child.join()
    return [results[pipe] for pipe in children]


def _child(pipe, task: bytes) -> None:
    try:
        (module, name), arguments, options, place = pickle.loads(task)
        if place:
            _join(*place)
        function = inspect.unwrap(getattr(importlib.import_module(module), name))
        pipe.send_bytes(pickle.dumps((None, function(*arguments, **options))))
    except (Exception, pytest.fail.Exception):
        pipe.send_bytes(pickle.dumps((AssertionError(f"in the child:\n{traceback.format_exc()}"), None)))
    pipe.poll(None)  # A rank that left now could break its peers' last collective.


def _join(rank: int, ranks: int, store: str) -> None:
    import torch

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", store, timedelta(seconds=120), ranks, rank)
