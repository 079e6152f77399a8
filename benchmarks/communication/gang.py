"""Starts a contender's processes, each on its host. Autostage's run the code of its pods."""

import multiprocessing
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from autostage.api.documents.assignment import RENDEZVOUS_PORT, Assignment
from autostage.api.documents.reports import Progress
from autostage.api.errors import UserError
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import core_shares, take_cores
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.launcher.launcher import RankTask
from autostage.runtime.worker import aggregation, tasks
from benchmarks.communication import model
from benchmarks.communication.network import Host, Network

_CONTEXT = multiprocessing.get_context("forkserver")
_PORTS = count(RENDEZVOUS_PORT)


def _stock_ddp(launcher: LauncherPipe, referee: str, rank: int, ranks: int, store: str) -> None:
    take_cores(core_shares(ranks, None)[rank])
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    training = model.job(referee)
    torch.manual_seed(0)
    replica = torch.nn.parallel.DistributedDataParallel(training.model(), gradient_as_bucket_view=True)
    optimizer = training.optimizer(list(replica.named_parameters()))
    own = Subset(training.dataset, range(rank, len(training.dataset), ranks))  # type: ignore[arg-type]
    keep_freed_memory()  # as Autostage's ranks do
    for step, batch in enumerate(DataLoader(own, model.BATCH_SIZE // ranks), 1):
        loss = training.compute_loss(replica, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        launcher.send(Progress(attempt=1, step=step, loss=loss.item(), step_seconds=0))


def _rank(launcher: LauncherPipe, assignment: Assignment, rank: int, ranks: int) -> None:
    address = assignment.rendezvous_host, assignment.rendezvous_port
    listener = None if rank else socket.create_server(address)
    tasks.train_rank(launcher, RankTask(assignment, rank, 0, core_shares(ranks, None)[rank], listener))


def _on_host(pipe: Connection, host: Host, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    host.enter()
    with suppress(EOFError, ConnectionError):  # The referee has gone.
        work(LauncherPipe(pipe), *arguments)


class Gang:
    """One contender's processes, and the losses that they report."""

    def __init__(self, network: Network) -> None:
        self._network, self._port = network, next(_PORTS)
        self._processes: list[Any] = []
        self._losses: dict[int, list[float]] = defaultdict(list)

    def start_ddp(self, referee: str) -> Callable[[], None]:
        workers = self._network.workers
        for rank, host in enumerate(workers):
            self._start(
                host, _stock_ddp, referee, rank, len(workers), f"tcp://{workers[0].address}:{self._port}"
            )
        return self._end

    def start_plan(self, assignment: Assignment) -> Callable[[], None]:
        plan, network = assignment.plan, self._network
        assert plan
        hosts = {host.name: host for host in network.workers + network.points}
        update = {"rendezvous_host": hosts[plan.pods[0].node].address, "rendezvous_port": self._port}
        assignment = assignment.model_copy(update=update)
        for pod in plan.pods:
            for rank in pod.ranks:
                self._start(hosts[pod.node], _rank, assignment, rank, plan.devices)
        for index, name in enumerate(plan.exchange.aggregators):
            self._start(hosts[name], aggregation.serve, assignment, index)
        return self._end

    def loss(self, steps: range) -> float:
        return fmean(fmean(self._losses[step]) for step in steps)

    def _start(self, host: Host, work: Callable[..., None], *arguments: Any) -> None:
        ours, theirs = _CONTEXT.Pipe()
        self._processes.append(_CONTEXT.Process(target=_on_host, args=(theirs, host, work, arguments)))
        self._processes[-1].start()
        theirs.close()
        threading.Thread(target=self._listen, args=(ours,), daemon=True).start()

    def _listen(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                event = pipe.recv()
                if isinstance(event, Progress):
                    self._losses[event.step].append(event.loss)
                elif isinstance(event, UserError):
                    print(event.details, event, file=sys.stderr)

    def _end(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
