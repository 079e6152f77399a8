"""The life of an aggregator's process: it joins an attempt, serves it, and leaves when the ranks have."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.api.errors import UserError
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.launcher.launcher import AggregatorReady
from autostage.runtime.parallel.grad_sync.aggregators.protocol import (
    LINKING,
    AggregatorLinks,
    reduction_trees,
)
from autostage.runtime.parallel.grad_sync.aggregators.reducer import TreeReducer
from autostage.runtime.user_code.frames import summary
from autostage.runtime.user_code.library_errors import is_lost_link
from autostage.runtime.worker.rendezvous import open_store_as_aggregator
from autostage.runtime.worker.watchdog import BEAT_SECONDS, SILENCE_SECONDS

_LINK_TIMEOUT = timedelta(days=20)
"""Only the ranks can tell a long evaluation from a hang."""


def serve(launcher: LauncherPipe, assignment: Assignment, index: int) -> None:
    """Runs one aggregator. If the ranks fail it ends without an error, since they report that themselves."""
    plan = assignment.plan
    assert plan
    torch.set_num_threads(1)
    member, faults = plan.devices + index, list[Exception]()
    linked, waited_seconds = threading.Event(), 0.0

    def in_background(work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                faults.append(error)

        threading.Thread(target=guarded, daemon=True).start()

    def join() -> None:
        links = AggregatorLinks(plan, member, open_store_as_aggregator(assignment, member), _LINK_TIMEOUT)
        linked.set()
        for tree in reduction_trees(plan):
            for loop in TreeReducer(links, tree, member).loops:
                in_background(loop)
        launcher.send(AggregatorReady())

    store = open_store_as_aggregator(assignment, member)
    in_background(join)  # It has its own connection, as a wait on the store would hold up the heartbeat.
    with suppress(dist.DistError):
        while not store.check(["verdict"]):
            store.set(f"beat/{member}", f'[0, "", {time.monotonic()}]')
            for fault in faults:
                if not linked.is_set() or not is_lost_link(fault):
                    raise UserError(summary(fault), AGGREGATOR_LOST)
            if not linked.is_set() and store.check([LINKING]):
                waited_seconds += BEAT_SECONDS
                if waited_seconds > SILENCE_SECONDS:
                    raise UserError("it and the ranks cannot connect to each other", AGGREGATOR_LOST)
            time.sleep(BEAT_SECONDS)
