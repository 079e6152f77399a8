"""Joins the members of one attempt, with static ranks and a deadline that names who is missing.

The members are the ranks, and after them the aggregators.
"""

import math
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.reports import AGGREGATOR_LOST, PEER_LOST
from autostage.api.errors import UserError
from autostage.runtime.cuda.nccl import backend_for
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.launcher.launcher import RankTask, describe_member
from autostage.runtime.parallel.grad_sync.exchange import GradSync, connect_grad_sync

# torch's own timeouts name nobody, so they come after the watchdog's.
_BACKSTOP_SECONDS = 60


def _timeout(assignment: Assignment) -> timedelta:
    return timedelta(seconds=assignment.spec.training.peer_timeout_seconds + _BACKSTOP_SECONDS)


def _client(assignment: Assignment, host: str, listen_fd: int | None = None) -> dist.Store:
    """Connects to the store. Keys carry the attempt, so a rank left over from an earlier one cannot join."""
    store = dist.TCPStore(
        host,
        assignment.rendezvous_port,
        is_master=listen_fd is not None,
        timeout=_timeout(assignment),
        wait_for_workers=False,
        master_listen_fd=listen_fd,
    )
    return dist.PrefixStore(f"{assignment.run_id}/{assignment.attempt}", store)


def connect(task: RankTask, listen_fd: int | None = None) -> dist.Store:
    host = task.assignment.rendezvous_host if task.listener is None else task.listener.getsockname()[0]
    return _client(task.assignment, host, listen_fd)


class _JoinDeadline:
    """Waits for members to join, and names the one that is missing when time is up."""

    def __init__(self, assignment: Assignment, seconds: float) -> None:
        self._assignment, self._seconds = assignment, seconds
        self._deadline = time.monotonic() + self._seconds

    def wait_for_the_host(self) -> None:
        while True:
            address = (self._assignment.rendezvous_host, self._assignment.rendezvous_port)
            try:
                socket.create_connection(address, timeout=5).close()
                return
            except OSError as error:  # A Service's name resolves only some time after its pod starts.
                self._pause(0, f" at {address[0]}:{address[1]} ({error})")
                time.sleep(0.2)

    def wait_for_all(self, store: dist.Store) -> None:
        plan = self._assignment.plan
        assert plan
        for member in range(plan.devices + len(plan.exchange.aggregators)):
            while not store.check([f"joined/{member}"]):
                self._pause(member, reason=PEER_LOST if member < plan.devices else AGGREGATOR_LOST)

    def _pause(self, missing: int, hint: str = "", reason: str = PEER_LOST) -> None:
        if time.monotonic() > self._deadline:
            name = describe_member(self._assignment, missing)
            raise UserError(f"{name} did not join in {self._seconds} s{hint}", reason)
        time.sleep(0.05)


def open_store(task: RankTask) -> dist.Store:
    """Joins the store as a rank, and returns once every member has arrived."""
    deadline = _JoinDeadline(task.assignment, task.assignment.spec.training.peer_timeout_seconds)
    if task.listener is None:
        deadline.wait_for_the_host()
    store = connect(task, task.listener.fileno() if task.listener else None)
    store.set(f"joined/{task.rank}", "")
    deadline.wait_for_all(store)
    return store


def open_store_as_aggregator(assignment: Assignment, member: int) -> dist.Store:
    """Joins the store without a deadline, since stage pods may take long to start."""
    _JoinDeadline(assignment, math.inf).wait_for_the_host()
    store = _client(assignment, assignment.rendezvous_host)
    store.set(f"joined/{member}", "")
    return store


def join_gang(task: RankTask, store: dist.Store, device: torch.device) -> tuple[ParallelContext, GradSync]:
    """Makes this rank's process groups and its connections to any aggregators."""
    plan, timeout = task.assignment.plan, _timeout(task.assignment)
    assert plan
    backend = backend_for(device)
    dist.init_process_group(backend, store=store, rank=task.rank, world_size=plan.devices, timeout=timeout)
    parallel = ParallelContext(plan, device, timeout)
    return parallel, connect_grad_sync(parallel, store, timeout)
